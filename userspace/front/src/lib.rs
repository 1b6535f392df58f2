//! The front end: takes unary gRPC calls, and hands each to a worker with its scheduling decision.
//!
//! A call is written to one worker, once. Whatever happens after that ends it with a status.

#![forbid(unsafe_code)]

mod call;
mod grpc;
mod pool;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::net::{TcpListener, TcpStream, UnixStream};
use tokio::runtime::{Builder, Runtime};

use pool::Pool;

/// Dropping it closes the port and every connection, so that calls in flight end as `UNAVAILABLE`.
pub struct Front {
    runtime: Runtime,
    pool: Arc<Pool>,
}

async fn converse(client: TcpStream, pool: Arc<Pool>) -> Result<(), h2::Error> {
    let _ = client.set_nodelay(true);
    let mut settings = h2::server::Builder::new();
    settings.max_concurrent_streams(1024).max_header_list_size(16 << 10);
    let mut connection = settings.initial_connection_window_size(1 << 20).handshake(client).await?;
    while let Some((request, respond)) = connection.accept().await.transpose()? {
        tokio::spawn(call::answer(request, respond, Arc::clone(&pool)));
    }
    Ok(())
}

impl Front {
    /// A method is `short` if its calls take at most that much CPU time.
    pub fn start(listener: std::net::TcpListener, short: Duration) -> io::Result<Self> {
        Self::around(Pool::new(short), listener)
    }

    fn around(pool: Pool, listener: std::net::TcpListener) -> io::Result<Self> {
        let runtime =
            Builder::new_multi_thread().thread_name("trimtab-front").enable_all().build()?;
        let (front, pool) = (runtime.handle().clone(), Arc::new(pool));
        listener.set_nonblocking(true)?;
        let _within = front.enter();
        let (listener, shared) = (TcpListener::from_std(listener)?, Arc::clone(&pool));
        front.spawn(async move {
            loop {
                match listener.accept().await {
                    Ok((client, _)) => drop(tokio::spawn(converse(client, Arc::clone(&shared)))),
                    // It is out of descriptors.
                    Err(_) => tokio::time::sleep(Duration::from_millis(10)).await,
                }
            }
        });
        let swept = Arc::clone(&pool);
        front.spawn(async move {
            loop {
                tokio::time::sleep(Duration::from_millis(500)).await;
                swept.sweep();
            }
        });
        Ok(Self { runtime, pool })
    }

    /// Takes the worker at the other end of a socket on.
    pub fn hire(&self, worker: std::os::unix::net::UnixStream) -> io::Result<()> {
        let _within = self.runtime.enter();
        worker.set_nonblocking(true)?;
        self.pool.hire(UnixStream::from_std(worker)?);
        Ok(())
    }
}
