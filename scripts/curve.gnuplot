# Plots the `curve` benchmark, whose file is named by the variable `data`.
set terminal svg size 760,440 font "sans-serif,13" background "white"
set title "Short requests' p99 on Wave's mix: one CPU, instruction-counted"
set xlabel "Offered load, % of the CPU"
set ylabel "µs"
set logscale y
set grid
set key outside right noenhanced
plot for [i=0:*] data index i using 1:2 with linespoints lw 2 title columnheader(2)
