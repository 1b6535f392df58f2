//! Watches that never end, and that neither a bad object nor a server that is away can upset.

use std::fmt::Debug;
use std::time::Duration;

use futures_util::{Stream, StreamExt};
use kube::api::Api;
use kube::core::DeserializeGuard;
use kube::runtime::watcher::{self, Event};
use kube::{Client, Resource};
use serde::de::DeserializeOwned;

const PAUSES: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(16)];

/// From half of a pause to all of it, so that a thousand nodes do not come back together.
pub fn jittered(pause: Duration) -> Duration {
    pause.mul_f64(0.5 + fastrand::f64() / 2.0)
}

/// After an error it pauses, for twice as long each time until it has news again.
pub fn follow<K>(api: Api<K>, config: watcher::Config) -> impl Stream<Item = Event<K>>
where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let mut next = PAUSES[0];
    watcher::watcher(api, config).filter_map(move |event| {
        let pause = next;
        next = match &event {
            // A listing begins with this whether or not the server is there.
            Ok(Event::Init) => next,
            Ok(_) => PAUSES[0],
            Err(_) => (next * 2).min(PAUSES[1]),
        };
        async move {
            if let Err(error) = &event {
                tracing::warn!("cannot watch: {error}");
                tokio::time::sleep(jittered(pause)).await;
            }
            event.ok()
        }
    })
}

/// An object that cannot be read counts as gone. `blank` stands in for it in that event.
fn sift<K: Resource>(event: Event<DeserializeGuard<K>>, blank: fn() -> K) -> Event<K> {
    let (object, kind): (_, fn(K) -> Event<K>) = match event {
        Event::Init => return Event::Init,
        Event::InitDone => return Event::InitDone,
        Event::InitApply(object) => (object, Event::InitApply),
        Event::Apply(object) => (object, Event::Apply),
        Event::Delete(object) => (object, Event::Delete),
    };
    object.0.map_or_else(
        |invalid| {
            tracing::warn!(
                "{:?} is left out: {}",
                invalid.metadata.name.as_deref().unwrap_or_default(),
                invalid.error
            );
            let mut gone = blank();
            *gone.meta_mut() = invalid.metadata;
            Event::Delete(gone)
        },
        kind,
    )
}

/// As [`follow`], in every namespace, for objects that others write.
pub fn follow_each<K>(
    client: &Client,
    config: watcher::Config,
    blank: fn() -> K,
) -> impl Stream<Item = Event<K>> + use<K>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
{
    follow(Api::<DeserializeGuard<K>>::all(client.clone()), config)
        .map(move |event| sift(event, blank))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::api::Budget;

    #[test]
    fn an_object_that_cannot_be_read_harms_only_itself() {
        let budget = |name: &str, observe| json!({ "metadata": { "name": name }, "spec": { "observe": observe } });
        let list = json!([budget("bad", json!("perhaps")), budget("good", json!(true))]);
        let read: [DeserializeGuard<Budget>; 2] = serde_json::from_value(list).unwrap();
        let events = read.map(|it| sift(Event::Apply(it), || Budget::new("", Default::default())));
        let [Event::Delete(bad), Event::Apply(good)] = events else { panic!("{events:?}") };
        assert!(bad.metadata.name.unwrap() == "bad" && good.spec.observe);
    }
}
