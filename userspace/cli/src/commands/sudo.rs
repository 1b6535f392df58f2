//! Whom a command acts for.

/// The user who called sudo, if that is how we came to be root.
pub fn invoking_user() -> Option<(u32, u32)> {
    let id = |name: &str| std::env::var(name).ok()?.parse().ok();
    id("SUDO_UID").zip(id("SUDO_GID")).filter(|_| rustix::process::geteuid().is_root())
}
