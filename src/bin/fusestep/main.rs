//! The `fusestep` command.

mod bench;
mod device;
mod inspect;
mod replay;
mod verify;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use fusestep::Rule;

/// Checks and times fused optimizer steps, on a GPU or the CPU.
#[derive(Parser)]
#[command(version, after_help = "Exit status: 0 success, 1 a mismatch, 2 unusable input.")]
struct Arguments {
    /// `auto`, `gpu`, `software`, `cpu`, part of an adapter's name, or its PCI address
    #[arg(long, global = true, default_value = "auto")]
    device: device::Choice,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// List the devices on this machine
    Devices(device::Arguments),
    /// Time steps, beside the ceiling that memory traffic sets
    Bench(Box<bench::Arguments>),
    /// Check every rule, feature and format against the f64 reference
    Verify(verify::Arguments),
    /// Run a recorded case, and check the results that it expects
    Replay(replay::Arguments),
    /// Check a checkpoint and describe it
    Inspect(inspect::Arguments),
}

/// The error for a result that is wrong, as opposed to input that cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Mismatch(String);

/// Parses a rule's name into the rule with its default options.
fn rule_parser() -> impl TypedValueParser<Value = Rule> {
    PossibleValuesParser::new(Rule::all().iter().map(Rule::name))
        .map(|name| Rule::named(&name).expect("the name is from the same list"))
}

/// Every value that is one of a list of names may be typed in any letter case.
fn parse_arguments() -> Arguments {
    let any_case = |argument: clap::Arg| {
        let takes_values = argument.get_action().takes_values();
        argument.ignore_case(takes_values)
    };
    let parser = Arguments::command().mut_subcommands(|command| command.mut_args(any_case));
    Arguments::from_arg_matches(&parser.get_matches()).unwrap_or_else(|error| error.exit())
}

fn main() -> ExitCode {
    let Arguments { device, command } = parse_arguments();
    // Commands write with `writeln!`, since `println!` panics on a closed pipe.
    let out = &mut io::stdout();
    let result = match command {
        Command::Devices(arguments) => device::list(&arguments, out),
        Command::Bench(arguments) => bench::run(&arguments, &device, out),
        Command::Verify(arguments) => verify::run(&arguments, &device, out),
        Command::Replay(arguments) => replay::run(&arguments, &device, out),
        Command::Inspect(arguments) => inspect::run(&arguments, out),
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    if error.downcast_ref::<io::Error>().is_some_and(|io| io.kind() == io::ErrorKind::BrokenPipe) {
        // What a shell reports for SIGPIPE. Checks that were cut short must not count as passed.
        return ExitCode::from(141);
    }
    let _ = writeln!(io::stderr(), "error: {error:#}");
    ExitCode::from(if error.is::<Mismatch>() { 1 } else { 2 })
}
