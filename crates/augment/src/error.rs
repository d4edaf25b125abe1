//! What can go wrong when a transform is built or applied.

/// The result of building or applying a transform.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Any error of the caller's own code, such as that of a [`Recordings`](crate::Recordings).
pub type BoxedError = Box<dyn std::error::Error + Send + Sync>;

/// A transform was given something that it cannot use.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is out of range.
    #[error("{transform}: {parameter} is {value}, but must be {expected}")]
    Parameter {
        /// The transform's name.
        transform: &'static str,
        /// The setting's name.
        parameter: &'static str,
        /// The value found.
        value: String,
        /// The values that would do.
        expected: String,
    },
    /// The audio or the draw does not suit the transform.
    #[error("{transform}: {problem}")]
    Input {
        /// The transform's name.
        transform: &'static str,
        /// What was found, and what was needed.
        problem: String,
    },
    /// A key given to [`keys`](crate::keys) is unknown or has a bad value.
    #[error("{key} {problem}")]
    Key {
        /// The key, without the name of its block.
        key: String,
        /// What was found, and what was needed.
        problem: String,
    },
    /// A room response or a noise could not be read or used.
    #[error("{transform}: cannot use {recording}: {cause}")]
    Recording {
        /// The transform's name.
        transform: &'static str,
        /// The name of the recording or its folder.
        recording: String,
        /// What is wrong with it.
        cause: BoxedError,
    },
    /// The system has no MP3 encoder.
    #[error(
        "{transform} needs the LAME library, which did not load ({cause}). Install it with `apt \
         install libmp3lame0`, `dnf install lame-libs`, `brew install lame` or `conda install -c \
         conda-forge lame` (then put its folder in LD_LIBRARY_PATH), or set {transform} to 0"
    )]
    MissingLame {
        /// The transform's name.
        transform: &'static str,
        /// What the system's loader said.
        cause: String,
    },
}

impl Error {
    /// The same error under the name of the stage that the transform serves as.
    pub(crate) fn renamed(mut self, rename: impl Fn(&'static str) -> &'static str) -> Self {
        match &mut self {
            Self::Parameter { transform, .. }
            | Self::Input { transform, .. }
            | Self::Recording { transform, .. }
            | Self::MissingLame { transform, .. } => *transform = rename(transform),
            Self::Key { .. } => {}
        }
        self
    }

    pub(crate) fn parameter(
        transform: &'static str,
        parameter: &'static str,
        value: impl ToString,
        expected: impl Into<String>,
    ) -> Self {
        Self::Parameter {
            transform,
            parameter,
            value: value.to_string(),
            expected: expected.into(),
        }
    }
}
