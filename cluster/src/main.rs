//! `trimtab-kube`: the controller, and the node's side.

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use tokio::signal::unix::{SignalKind, signal};
use tracing::Level;
use tracing_subscriber::{filter::Targets, prelude::*};
use trimtab_kube::{controller, node};

/// Share one CPU and memory budget among an application's pods, across a Kubernetes cluster
#[derive(Parser)]
#[command(name = "trimtab-kube", version)]
enum Command {
    Controller(controller::Args),
    Node(node::Args),
}

async fn run(command: Command) -> Result<()> {
    let (mut term, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let stop = async move {
        tokio::select! {
            _ = term.recv() => {}
            _ = interrupt.recv() => {}
        }
    };
    let client = kube::Client::try_default()
        .await
        .context("cannot find a cluster; run this in a pod, or set KUBECONFIG")?;
    match command {
        Command::Controller(args) => controller::run(client, &args, stop).await,
        Command::Node(args) => {
            node::run(client, &args.name, &mut node::Daemon::new(args.socket, args.cgroups), stop)
                .await
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let command = Command::parse();
    tracing_subscriber::fmt()
        .with_target(false)
        .with_writer(std::io::stderr)
        .log_internal_errors(false)
        .finish()
        // kube logs each failed request, and so do we, with what it was for.
        .with(Targets::new().with_target("trimtab_kube", Level::INFO))
        .init();
    let Err(error) = run(command).await else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}
