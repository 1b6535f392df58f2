//! Hooks on the kernel's private functions, which a compiler may inline and a release may rename.

/// Calls `load` with every hook or, if that fails, with those that work alone. Also returns the rest.
pub fn with_those_present<'a, T, E>(
    hooks: &[&'a str],
    load: impl Fn(&[&'a str]) -> Result<T, E>,
) -> Result<(T, Vec<&'a str>), E> {
    if let Ok(loaded) = load(hooks) {
        return Ok((loaded, Vec::new()));
    }
    let (present, missing): (Vec<_>, _) = hooks.iter().partition(|hook| load(&[hook]).is_ok());
    Ok((load(&present)?, missing))
}
