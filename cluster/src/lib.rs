//! One CPU and memory budget for an application's pods, across a Kubernetes cluster.
//!
//! The [`controller`] divides each [`api::Budget`] among nodes, and writes a node's shares in its
//! [`api::BudgetLease`]. The [`node`] hands them to Trimtab's daemon, which moves them among the pods,
//! and reports in the same object what it holds and wants. All state is in those objects.

pub mod api;
pub mod controller;
pub mod node;
mod quantity;
mod watches;

/// Short, so that a cut-off client finds out in good time.
const REQUEST_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(3);

/// Gives up on an API call that takes too long.
async fn promptly<T>(call: impl Future<Output = kube::Result<T>>) -> anyhow::Result<T> {
    let answer = tokio::time::timeout(REQUEST_TIMEOUT, call).await;
    Ok(answer
        .map_err(|_| anyhow::anyhow!("the API server did not answer in {REQUEST_TIMEOUT:?}"))??)
}
