//! Shows what the libraries report through `tracing`, as plain lines on standard error.

use std::{fmt, io::IsTerminal};

use tracing::{Event, Level, Subscriber};
use tracing_subscriber::{
    fmt::{FmtContext, FormatEvent, FormatFields, format::Writer},
    registry::LookupSpan,
};

/// `may_be_rank` is whether this command launches a job, whose ranks speak with one voice.
pub(crate) fn install(may_be_rank: bool) {
    tracing_subscriber::fmt()
        .with_max_level(Level::INFO)
        .with_writer(std::io::stderr)
        .log_internal_errors(false)
        .event_format(PlainLine { may_be_rank, is_terminal: std::io::stderr().is_terminal() })
        .init();
}

struct PlainLine {
    may_be_rank: bool,
    is_terminal: bool,
}

impl<S, N> FormatEvent<S, N> for PlainLine
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let (level, mut message) = (*event.metadata().level(), String::new());
        context.format_fields(Writer::new(&mut message), event)?;
        if self.may_be_rank && consort_dist::relay_message(level, &message) {
            return Ok(());
        }
        let label = match level {
            Level::ERROR => "error: ",
            Level::WARN => "warning: ",
            _ => "",
        };
        // Erases a progress bar, which draws itself again below.
        let erase = if self.is_terminal && !label.is_empty() { "\r\x1b[2K" } else { "" };
        writeln!(writer, "{erase}{label}{message}")
    }
}
