//! The command line. The man pages and the completions are made from it.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::builder::{PossibleValue, PossibleValuesParser};
use clap::{Args, CommandFactory, Parser, Subcommand, ValueEnum};
use trimtab_daemon::{Catalogue, DEFAULT, Visitor};
use trimtab_link::window::Spec;
use trimtab_policy::Span;
use trimtab_subsystem::choice::Setting;
use trimtab_subsystem::{Home, Policies};

/// Change how a stock Linux kernel shares out CPUs, memory, I/O and connections, live, with policies written in Rust
#[derive(Parser)]
#[command(name = "trimtab", version)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Print JSON
    #[arg(long, global = true)]
    pub json: bool,
}

/// With the commands that the subsystems add.
pub fn command() -> clap::Command {
    struct Extender(clap::Command);

    impl Visitor for Extender {
        fn visit<H: Home>(&mut self, _: Policies<H>) {
            self.0 = H::Command::augment_subcommands(std::mem::take(&mut self.0));
        }
    }
    Catalogue::BUILT_IN.each(Extender(Cli::command())).0
}

/// Takes the name of a subsystem.
fn subsystem() -> PossibleValuesParser {
    struct Names(Vec<PossibleValue>);

    impl Visitor for Names {
        fn visit<H: Home>(&mut self, _: Policies<H>) {
            self.0.push(PossibleValue::new(H::NAME).help(H::SUMMARY));
        }
    }
    PossibleValuesParser::new(Catalogue::BUILT_IN.each(Names(Vec::new())).0)
}

#[derive(Subcommand)]
pub enum Command {
    /// Run the daemon in the foreground. SIGHUP reloads; SIGINT and SIGTERM restore and exit
    Run(Run),
    /// Show what the daemon and the kernel are doing; fails unless all is running
    Status,
    /// Replace a policy live, until the next reload
    Swap {
        #[arg(value_parser = subsystem())]
        subsystem: String,
        /// A name from `trimtab policies`, the path of a policy's program or, for sched, "kernel"
        policy: String,
        /// The policy's parameters
        #[arg(value_name = "KEY=VALUE")]
        params: Vec<Setting>,
        /// Replace this enclave's policy, and not the top level's
        #[arg(long, value_name = "NAME")]
        enclave: Option<String>,
    },
    /// Have the daemon read its config again, and say whether it took it
    Reload {
        /// Say what would change and what that could harm, and change nothing
        #[arg(long)]
        dry_run: bool,
    },
    /// Validate a config and print it normalised; needs no root
    Check {
        file: PathBuf,
        /// Also list what each cgroup pattern matches on this host
        #[arg(long)]
        live: bool,
    },
    /// Say what this host supports, and how to get what it lacks
    Doctor {
        /// Take about a minute to make a report for a bug. It changes the scheduler for that time
        #[arg(long)]
        self_test: bool,
    },
    /// List the policies, with their purposes and parameters
    Policies,
    /// Watch each subsystem, and CPU use and waits by cgroup and thread; q quits
    Top {
        /// The time between readings
        #[arg(long, default_value = "1s")]
        interval: Span,
        /// Print one reading as plain text, and exit
        #[arg(long)]
        once: bool,
        /// What comes first in the lists of cgroups and threads
        #[arg(long, value_enum, default_value_t = Sort::Use, ignore_case = true)]
        sort: Sort,
    },
    /// Say what has slowed a service in the last minute, and show the latest decisions about it
    Why {
        /// A cgroup's path, an app's name, a systemd unit, a pid, a process's name or a container's id
        what: OsString,
    },
    /// Watch this host, change nothing, and print a config for it with the evidence; needs no daemon
    Advise {
        /// How long to watch
        #[arg(long, default_value = "60s")]
        duration: Span,
    },
    /// Alternate the present scheduler with another on live traffic, and say which is better
    Trial(Trial),
    /// Save the last seconds of switches, wake-ups, limits and decisions, for Perfetto
    Trace {
        /// The file to make; it must not exist
        file: PathBuf,
        /// Record for this long first [default: 2s, unless the config keeps the recorder on]
        #[arg(long)]
        duration: Option<Span>,
    },
    /// Capture a policy's events and decisions, or what tasks do, to a file until interrupted
    Record(Record),
    /// Run a policy over a recording; needs no root
    Replay(Replay),
    /// Say how the tasks of a recording would fare under other policies; needs no root
    Predict(Predict),
    /// Make a crate with a policy and its test, to start from
    NewPolicy(NewPolicy),
    /// Time a command under the kernel's scheduler and under policies
    Compare(Compare),
    /// Borrow one of scx_loader's scheduler names, or give it back
    #[command(subcommand)]
    Loader(Loader),
    /// Undo what a daemon that was killed has left behind; needs no config
    Restore,
    /// Undo a journal when the daemon on standard input dies or hangs; the daemon starts this
    #[command(hide = true)]
    Guard { journal: PathBuf, owner: u64 },
    /// Serve a folder over 9P on standard input, and reach nothing else; the daemon starts this
    #[command(hide = true)]
    Export {
        folder: PathBuf,
        user: String,
        #[arg(long)]
        writable: bool,
    },
    /// Be the bench's machine on standard input and output; `predict` starts this
    #[command(hide = true)]
    Machine,
    /// Write the man pages and shell completions into a folder
    #[command(hide = true)]
    Generate { folder: PathBuf },
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Sort {
    /// The most CPU time
    Use,
    /// The longest waits, by their 99th percentile
    Wait,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Better {
    Lower,
    Higher,
}

#[derive(Args)]
pub struct Trial {
    /// A name from `trimtab policies`, the path of a policy's program, or "kernel"
    pub policy: String,
    /// The policy's parameters
    #[arg(value_name = "KEY=VALUE")]
    pub params: Vec<Setting>,
    /// waits:CGROUP, or http://HOST/metrics#NAME, or with a command what `compare --metric` takes
    #[arg(long, value_name = "SOURCE")]
    pub metric: Option<String>,
    /// How long to try
    #[arg(long, default_value = "10min")]
    pub duration: Span,
    /// About how long each side has at a time [default: a 40th of the duration, up to 30s]
    #[arg(long)]
    pub slice: Option<Span>,
    /// Which figure of waits, or of a histogram, is compared
    #[arg(long, default_value_t = 99.0)]
    pub percentile: f64,
    /// Which way the metric should go [default: lower]
    #[arg(long, value_enum, ignore_case = true)]
    pub better: Option<Better>,
    /// Leave the new policy in charge if it is clearly better
    #[arg(long)]
    pub keep: bool,
    /// A command that prints the metric. Under sudo it runs as the user who called sudo
    #[arg(last = true)]
    pub command: Vec<OsString>,
}

#[derive(Args)]
pub struct Run {
    /// The config [default: /etc/trimtab/trimtab.toml if there is one, or else the fair policy]
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Schedule with this policy, whatever the config says
    #[arg(long, value_name = "POLICY")]
    pub sched: Option<String>,
    /// A parameter of the top-level scheduling policy; repeatable
    #[arg(long, value_name = "KEY=VALUE")]
    pub set: Vec<Setting>,
    /// Run the policies on the trimtab-agent at the other end of file:PATH or pci:ADDRESS
    #[arg(long, value_name = "SPEC")]
    pub link: Option<Spec>,
    /// Start the policies and report what they would do, but change nothing
    #[arg(long)]
    pub observe: bool,
    /// Log more
    #[arg(long, short)]
    pub verbose: bool,
}

#[derive(Args)]
pub struct Record {
    /// The file to make; it must not exist
    pub file: PathBuf,
    /// Stop after this long
    #[arg(long)]
    pub duration: Option<Span>,
    #[arg(long, default_value = DEFAULT, value_parser = subsystem())]
    pub subsystem: String,
    /// Record this enclave, and not the top level
    #[arg(long, value_name = "NAME")]
    pub enclave: Option<String>,
    /// Record each thread's bursts, sleeps and wake-ups for `trimtab predict`; needs no daemon
    #[arg(long, conflicts_with = "enclave")]
    pub tasks: bool,
}

#[derive(Args)]
pub struct Predict {
    /// A file from `trimtab record --tasks`
    #[arg(value_name = "RECORDING")]
    pub file: PathBuf,
    /// Each a name, a program's path or a config that ends in .toml, with any KEY=VALUE after it
    #[arg(value_name = "POLICY", required = true)]
    pub policies: Vec<String>,
}

#[derive(Args)]
pub struct NewPolicy {
    /// Where to make it; it must be new or empty, and gives the policy its name
    #[arg(value_name = "DIR")]
    pub folder: PathBuf,
    #[arg(long, value_name = "NAME", default_value = DEFAULT, value_parser = subsystem())]
    pub subsystem: String,
    /// Trimtab's repository [default: the one that this program was built from, at its commit]
    #[arg(long, value_name = "URL")]
    pub git: Option<String>,
    /// A commit or a tag there
    #[arg(long)]
    pub rev: Option<String>,
}

#[derive(Args)]
pub struct Replay {
    pub file: PathBuf,
    /// A name or a program's path [default: the recorded policy, with its parameters]
    pub policy: Option<String>,
    /// The policy's parameters
    #[arg(value_name = "KEY=VALUE")]
    pub params: Vec<Setting>,
    /// Also print each event and decision, as a line of JSON for each step
    #[arg(long)]
    pub trace: bool,
}

#[derive(Args)]
pub struct Compare {
    /// A policy, with any parameters in the same word: "shinjuku slice=50us"; repeatable
    #[arg(long, default_values = ["fair", "shinjuku"])]
    pub policy: Vec<String>,
    /// How many times to run the command under each
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u32).range(2..=1000))]
    pub runs: u32,
    /// Also compare a figure in the command's output: that after or under this text, or regex:PATTERN, column:NAME[@ROW] or json:PATH; repeatable
    #[arg(long, value_name = "PICK")]
    pub metric: Vec<String>,
    /// The workload. Under sudo it runs as the user who called sudo
    #[arg(last = true, required = true)]
    pub command: Vec<OsString>,
}

#[derive(Subcommand)]
pub enum Loader {
    /// Make scx_loader start scx_trimtab under another scheduler's name. Restarts the loader
    Lend {
        /// The name to borrow, such as scx_flash
        name: String,
    },
    /// Give the name back. Restarts the loader
    Return,
    /// Merge the loader's config with Trimtab's modes; the loader's unit runs this at each start
    #[command(hide = true)]
    Refresh,
}
