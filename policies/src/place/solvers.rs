//! The two ways of solving a packing problem.

use pathfinding::prelude::{Matrix, kuhn_munkres_min};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;

use super::problem::Problem;

/// Gives each part in turn its cheapest node: new ones first, and the largest first.
pub fn greedy(problem: &mut Problem) {
    let size = |part: usize| {
        let shares = problem.capacities.iter().filter(|it| it[0] > 0.0).take(1);
        shares
            .map(|it| {
                (problem.parts[part].load[0] / it[0])
                    .max(problem.parts[part].load[1] / it[1].max(1.0))
            })
            .sum::<f64>()
    };
    let mut order: Vec<usize> = (0..problem.parts.len()).collect();
    order.sort_by(|a, b| {
        problem.parts[*a]
            .at
            .is_some()
            .cmp(&problem.parts[*b].at.is_some())
            .then(size(*b).total_cmp(&size(*a)))
    });
    for part in order {
        problem.take(part);
        let prices = problem
            .open_to(part)
            .iter()
            .map(|node| (node as usize, problem.price(part, node as usize)));
        prices
            .min_by(|a, b| a.1.total_cmp(&b.1))
            .into_iter()
            .for_each(|(node, _)| problem.put(part, node));
    }
}

const MOST_ROUNDS: usize = 600;
/// The solver takes whole numbers.
const SCALE: f64 = 1e6;
const FORBIDDEN: i64 = 1 << 50;

/// Starts as [`greedy`] does. Then, round after round, it lifts at most one part from each node and
/// has the Hungarian method find the best of all ways to put them back, one to a node. So it finds
/// exchanges among any number of nodes, none of whose single moves would pay.
pub fn exchange(problem: &mut Problem, seed: u64) {
    greedy(problem);
    let (mut random, count) = (Xoshiro256PlusPlus::seed_from_u64(seed), problem.loads.len());
    for _ in 0..MOST_ROUNDS {
        if !problem.is_overloaded() {
            return;
        }
        let mut residents = vec![Vec::new(); count];
        for (index, part) in problem.parts.iter().enumerate().filter(|(_, it)| it.allowed.len() > 1)
        {
            part.at.into_iter().for_each(|node| residents[node].push(index));
        }
        // A node that gives nothing up can still receive.
        let lift = |parts: &Vec<usize>| {
            parts.choose(&mut random).copied().filter(|_| random.random_bool(0.8))
        };
        let lifted: Vec<Option<usize>> = residents.iter().map(lift).collect();
        lifted.iter().flatten().for_each(|part| problem.take(*part));
        let row = |part: &Option<usize>| {
            let (problem, part, open) = (&*problem, *part, part.map(|part| problem.open_to(part)));
            (0..count).map(move |node| match part.zip(open) {
                None => 0,
                Some((part, open)) if open.contains(node as u32) => {
                    ((problem.price(part, node) * SCALE) as i64).min(FORBIDDEN >> 7)
                }
                Some(_) => FORBIDDEN,
            })
        };
        let prices = Matrix::square_from_vec(lifted.iter().flat_map(row).collect());
        let (_, nodes) = kuhn_munkres_min(&prices.expect("a row for each node"));
        lifted
            .into_iter()
            .zip(nodes)
            .for_each(|(part, node)| part.into_iter().for_each(|it| problem.put(it, node)));
    }
}

#[cfg(test)]
mod tests {
    use trimtab_policy::place::Nodes;

    use super::super::problem::Part;
    use super::*;

    const NODES: usize = 3;

    fn problem(sizes: &[f64]) -> Problem {
        let mut problem = Problem::new(vec![[10.0, 1.0]; NODES], vec![[0.0; 2]; NODES]);
        for (clan, cpu) in (0..).zip(sizes) {
            let prices = vec![0.0; NODES];
            problem.add(Part { load: [*cpu, 0.0], clan, allowed: Nodes(0b111), prices, at: None });
        }
        problem
    }

    fn overload(problem: &Problem) -> f64 {
        (0..NODES).map(|node| problem.overload(node)).sum()
    }

    #[test]
    fn exchanges_find_a_fit_in_nearly_every_case_where_trying_all_ways_does() {
        let (mut random, mut fits) = (Xoshiro256PlusPlus::seed_from_u64(1), [0; 3]);
        for seed in 0..100 {
            let sizes: Vec<f64> = (0..8).map(|_| random.random_range(1.0..6.0)).collect();
            let sum: f64 = sizes.iter().sum();
            let sizes: Vec<f64> = sizes.iter().map(|size| size * 29.0 / sum).collect();
            let fit = |way: usize| {
                let mut loads = [0.0; NODES];
                (0..).zip(&sizes).for_each(|(at, size)| loads[way / NODES.pow(at) % NODES] += size);
                loads.iter().all(|load| *load <= 10.0)
            };
            let [mut quick, mut thorough] = [(); 2].map(|()| problem(&sizes));
            greedy(&mut quick);
            exchange(&mut thorough, seed);
            let found =
                [overload(&quick) < 0.011, overload(&thorough) < 0.011, (0..NODES.pow(8)).any(fit)];
            (0..3).for_each(|way| fits[way] += u32::from(found[way]));
        }
        println!("of 100, a fit was found by greedy, by exchanges and by trying all: {fits:?}");
        assert!(fits[0] < fits[1] && 10 * fits[1] >= 8 * fits[2], "{fits:?}");
    }
}
