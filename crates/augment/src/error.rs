//! What can go wrong when a transform is built or applied.

/// The result of building or applying a transform.
pub type Result<T, E = Error> = std::result::Result<T, E>;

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
}

impl Error {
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
