//! Divides one resource of one budget among nodes. This is where the sum is held; it does no I/O.
//!
//! Shares fall first, and others rise only into what nobody holds. While every node has what it
//! wants, nothing falls, so a steady cluster stays still.

use trimtab_policy::limits::Split;

/// Room is made for a node to double, or to gain this many times its pods' equal part.
const STEP: u64 = 8;

/// A node, as the division sees it.
#[derive(Debug, Clone, Copy, Default)]
pub struct Claim {
    pub pods: u64,
    pub share: u64,
    /// What it may be using, which is at least its share.
    pub held: u64,
    /// What it cannot give up.
    pub pinned: u64,
    /// Its pods' requests, or a little for each.
    pub least: u64,
    pub wanted: u64,
    /// Its lease has run out, so it can be told nothing.
    pub silent: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Outcome {
    pub share: u64,
    pub exhausted: bool,
}

/// Each node's fair part of a budget.
struct Parts {
    /// As much of what it wants as the budget allows.
    needs: Vec<u64>,
    /// With what nobody wants spread on top.
    targets: Vec<u64>,
}

/// Max-min fair by pod, so that a node with more pods has more of a contended budget.
fn fair_parts(budget: u64, claims: &[Claim]) -> Parts {
    let kept = claims
        .iter()
        .filter(|claim| claim.silent)
        .fold(0u64, |sum, claim| sum.saturating_add(claim.held));
    let seats = |claim: &Claim| if claim.silent { 0 } else { claim.pods as usize };
    let mut split = Split::new(budget.saturating_sub(kept), claims.iter().map(seats).sum());
    let mut raise_to = |round: fn(&Claim) -> u64| {
        split.raise_to(claims.iter().flat_map(|claim| {
            std::iter::repeat_n(round(claim).div_ceil(claim.pods.max(1)), seats(claim))
        }));
        let mut given = split.given().iter();
        let of = |claim: &Claim| {
            if claim.silent { claim.share } else { given.by_ref().take(seats(claim)).sum() }
        };
        claims.iter().map(of).collect::<Vec<u64>>()
    };
    raise_to(|claim| claim.pinned.min(claim.held));
    raise_to(|claim| claim.least);
    let needs = raise_to(|claim| claim.wanted);
    Parts { needs, targets: raise_to(|_| u64::MAX) }
}

/// Within a twentieth, a share stays as it is.
fn is_worth_it(claim: &Claim, target: u64) -> bool {
    target > claim.share + claim.share / 20
}

fn is_short(claim: &Claim) -> bool {
    claim.wanted.max(claim.least) > claim.share
}

/// It is short, and its target would help.
fn waits(claim: &Claim, target: u64) -> bool {
    is_short(claim) && is_worth_it(claim, target)
}

/// What each node gives up to make room for the next step of those that are short. Each share that
/// falls costs API writes, so few give much: down to halfway between their need and their target.
fn donations(budget: u64, claims: &[Claim], needs: &[u64], targets: &[u64]) -> Vec<u64> {
    // A starved node cannot say how much it wants.
    let per_pod = budget / claims.iter().map(|claim| claim.pods).sum::<u64>().max(1);
    let next = |(claim, &target): (&Claim, &u64)| {
        let step = per_pod.saturating_mul(STEP * claim.pods).max(claim.share);
        match () {
            () if claim.silent => claim.held,
            () if claim.pods == 0 => 0,
            () if waits(claim, target) => target.min(claim.share.saturating_add(step)),
            () => claim.share,
        }
    };
    let mut lack =
        claims.iter().zip(targets).map(next).fold(0, u64::saturating_add).saturating_sub(budget);
    let surplus = |at: usize| claims[at].share.saturating_sub(needs[at].midpoint(targets[at]));
    let mut order: Vec<usize> = (0..claims.len()).filter(|at| claims[*at].pods > 0).collect();
    order.sort_by_key(|at| std::cmp::Reverse(surplus(*at)));
    let mut donations = vec![0; claims.len()];
    for at in order {
        donations[at] = surplus(at).min(lack);
        lack -= donations[at];
    }
    donations
}

pub fn divide(budget: u64, claims: &[Claim]) -> Vec<Outcome> {
    let Parts { needs, targets } = fair_parts(budget, claims);
    let sum = |of: fn(&Claim) -> u64| claims.iter().map(of).fold(0, u64::saturating_add);
    let donations = donations(budget, claims, &needs, &targets);

    // Those that are content wait for those that are short, or a donor would get its donation back.
    let anyone_waits = claims.iter().zip(&targets).any(|(claim, &target)| waits(claim, target));
    let is_overdrawn = sum(|claim| claim.held) > budget;
    let may_rise = |claim: &Claim, target: u64| {
        !is_overdrawn && is_worth_it(claim, target) && (is_short(claim) || !anyone_waits)
    };
    // What a node holds beyond its share is still its own, and costs nothing to give back to it.
    let mut gains = Split::new(budget.saturating_sub(sum(|claim| claim.held)), claims.len());
    gains.raise_to(claims.iter().zip(&targets).map(|(claim, &target)| {
        if may_rise(claim, target) { target.saturating_sub(claim.held) } else { 0 }
    }));
    let outcome = |(((claim, &target), gain), donation): (((&Claim, &u64), &u64), u64)| {
        let raised =
            if may_rise(claim, target) { target.min(claim.held + gain) } else { claim.share };
        let share = match () {
            () if claim.pods == 0 => target,
            () if donation > 0 => claim.share - donation,
            () if is_worth_it(claim, raised) => raised,
            () => claim.share,
        };
        Outcome { share, exhausted: is_short(claim) && !is_worth_it(claim, target) }
    };
    claims.iter().zip(&targets).zip(gains.given()).zip(donations).map(outcome).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn node(pods: u64, share: u64, wanted: u64) -> Claim {
        Claim { pods, share, held: share, least: 10 * pods, wanted, ..Claim::default() }
    }

    fn shares(budget: u64, claims: &[Claim]) -> Vec<u64> {
        divide(budget, claims).iter().map(|outcome| outcome.share).collect()
    }

    #[test]
    fn a_share_moves_only_once_it_is_released() {
        let mut claims = [node(1, 500, 100), node(1, 500, u64::MAX)];
        assert_eq!(shares(1000, &claims), [100, 500]);
        claims[0].share = 100;
        assert_eq!(shares(1000, &claims), [100, 500]);
        claims[0].held = 100;
        assert_eq!(shares(1000, &claims), [100, 900]);
    }

    #[test]
    fn nothing_moves_while_all_are_content_and_contention_is_settled_by_pods() {
        assert_eq!(shares(1000, &[node(1, 100, 50), node(1, 900, 20)]), [100, 900]);
        assert_eq!(shares(1000, &[node(1, 0, u64::MAX), node(3, 0, u64::MAX)]), [250, 750]);
        let full = divide(1000, &[node(1, 500, u64::MAX), node(1, 500, 500)]);
        assert_eq!([full[0].exhausted, full[1].exhausted], [true, false]);
    }

    /// Runs rounds in which nodes release a round late, and counts the shares that were written.
    fn writes_in(rounds: usize, budget: u64, claims: &mut [Claim]) -> usize {
        let mut writes = 0;
        for round in 0..rounds {
            for (share, claim) in shares(budget, claims).into_iter().zip(claims.iter_mut()) {
                writes += usize::from(share != claim.share);
                claim.held = if round % 2 == 0 { claim.held.max(share) } else { share };
                claim.share = share;
            }
        }
        writes
    }

    #[test]
    fn a_starved_node_disturbs_few_of_a_thousand_and_gets_all_that_is_spare_in_the_end() {
        let mut claims = vec![node(1, 1000, 500); 1000];
        claims[0].wanted = u64::MAX;
        assert_eq!(writes_in(1, 1_000_000, &mut claims), 16);
        writes_in(40, 1_000_000, &mut claims);
        assert!(claims[0].share > 475_000, "{:?}", claims[0]);
    }

    #[test]
    fn a_node_that_names_its_want_disturbs_few_and_leaves_them_room_to_vary() {
        let mut claims = vec![node(1, 1000, 500); 1000];
        claims[0].wanted = 3000;
        assert!(writes_in(20, 1_000_000, &mut claims) < 15 && claims[0].share >= 3000);
        claims[1..].iter_mut().for_each(|claim| claim.wanted = 600);
        assert_eq!(writes_in(20, 1_000_000, &mut claims), 0);
    }

    #[test]
    fn a_silent_node_keeps_what_it_holds() {
        let silent = Claim { silent: true, ..node(1, 300, 0) };
        assert_eq!(shares(1000, &[silent, node(1, 100, u64::MAX)]), [300, 700]);
    }

    proptest! {
        /// Nodes change their wishes, release late and fall silent, in any order.
        #[test]
        fn what_is_held_never_sums_past_the_budget_and_it_comes_to_rest(
            script in prop::collection::vec((0..5usize, 0..4u8, 0..1500u64), 1..80),
        ) {
            let mut claims = [0, 1, 2, 3, 4].map(|pods| node(pods, 0, 0));
            let round = |claims: &mut [Claim]| {
                for (outcome, claim) in divide(1000, claims).iter().zip(claims.iter_mut()) {
                    (claim.share, claim.held) = (outcome.share, claim.held.max(outcome.share));
                }
                assert!(claims.iter().map(|claim| claim.held).sum::<u64>() <= 1000, "{claims:?}");
            };
            for (index, act, amount) in script {
                let claim = &mut claims[index];
                match act {
                    0 => claim.wanted = amount,
                    1 if !claim.silent => claim.held = claim.share,
                    2 => claim.silent ^= true,
                    _ => claim.pods = amount % 4,
                }
                round(&mut claims);
            }
            let mut history = Vec::new();
            for _ in 0..8 {
                claims.iter_mut().for_each(|claim| claim.held = claim.share);
                round(&mut claims);
                history.push(claims.map(|claim| claim.share));
            }
            prop_assert_eq!(history[6], history[7]);
        }
    }
}
