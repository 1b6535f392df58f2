//! The one list of subsystems.

use trimtab_subsystem::{Home, Policies};

/// Something to do for each subsystem, with its types.
pub trait Visitor {
    /// Called once for each, in the order of the list.
    fn visit<H: Home>(&mut self, policies: Policies<H>);
}

macro_rules! subsystems {
    ($($name:ident: $home:ty,)+) => {
        /// The policies that a program is built with: a list for each subsystem, whose first is its default.
        #[derive(Clone, Copy)]
        #[non_exhaustive]
        #[allow(missing_docs)]
        pub struct Catalogue {
            $(pub $name: Policies<$home>,)+
        }

        impl Catalogue {
            /// Trimtab's own.
            pub const BUILT_IN: Self = Self { $($name: <$home>::POLICIES,)+ };

            /// Shows each subsystem to the visitor, and gives that back.
            pub fn each<V: Visitor>(&self, mut visitor: V) -> V {
                $(visitor.visit::<$home>(self.$name);)+
                visitor
            }
        }

        /// Every subsystem's name.
        pub const SUBSYSTEMS: &[&str] = &[$(<$home>::NAME,)+];
    };
}

// They start and are shown in this order, and stop in the reverse: limits are lifted before the
// scheduler goes.
subsystems! {
    sched: trimtab_subsystem_sched::Scheduling,
    limits: trimtab_subsystem_limits::Limiting,
    memtier: trimtab_subsystem_memtier::Tiering,
    wake: trimtab_subsystem_wake::Waking,
    shape: trimtab_subsystem_shape::Shaping,
    steer: trimtab_subsystem_steer::Steering,
    warm: trimtab_subsystem_warm::Warming,
    place: trimtab_subsystem_place::Placing,
}

/// The one that runs when there is no config, and that `--sched` and `scx_trimtab` are about.
pub const DEFAULT: &str = SUBSYSTEMS[0];
