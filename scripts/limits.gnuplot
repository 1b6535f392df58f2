# Limit against use under the stepped load. Usage: gnuplot -e "data='limits.dat'" limits.gnuplot
set terminal svg size 900,360 font "sans,12" background "white"
set multiplot layout 1,2
set xlabel "seconds"
set key above horizontal maxcols 3 samplen 2
set yrange [0:*]
do for [column in "2 4"] {
    set ylabel (column eq "2" ? "CPUs" : "MiB")
    plot data index 4 using 1:(column(0 + column)) with filledcurves x1 lc "#d8d8d8" title "use", \
        for [block = 1:4] data index block using 1:(column(1 + column)) with steps \
        lw (block == 3 ? 1 : 2) lc rgb word("#009e73 #56b4e9 #e69f00 #b2182b", block) \
        title word("static percentile escra headroom", block)
}
