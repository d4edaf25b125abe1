//! Layered configuration: where values come from, and how they are merged and checked.
//!
//! A [`Schema`] merges a list of [`Layer`]s, lowest priority first. Unknown keys are errors.

mod common;
mod environment;
mod file;
mod layer;
mod messages;
mod resolve;
mod schema;
mod values;

pub use consort_ops::section;

pub use self::{
    common::{
        BadSetting, BatchConfig, DataConfig, JobConfig, Micro, absolute, bad_setting,
        check_no_device_is_idle, devices_of, in_section, make_absolute, to_toml, within,
    },
    layer::{Entry, Kind, Layer},
    resolve::{Resolved, Setting, leaves},
    schema::{Purpose, Schema},
    values::{coerce, flatten, nearest},
};
pub use crate::job_config;
