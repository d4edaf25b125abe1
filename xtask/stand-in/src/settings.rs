//! The settings of the simulated machine, read from the `STAND_IN_*` environment variables.

use std::{env, str::FromStr, sync::LazyLock};

pub(crate) struct Settings {
    /// The physical index of each GPU that `CUDA_VISIBLE_DEVICES` makes visible.
    pub(crate) visible: Vec<usize>,
    /// The CUDA version that the driver supports, such as `(12, 4)`.
    pub(crate) driver: (i32, i32),
    pub(crate) capability: (i32, i32),
    pub(crate) memory_bytes: usize,
    /// The largest upload from pageable memory, in bytes, that does not count as waiting for the GPU.
    pub(crate) inline_bytes: usize,
    /// Whether this is a dry run, in which work is counted but not computed.
    pub(crate) is_dry: bool,
    /// The fault to inject, from `STAND_IN_FAULT`.
    pub(crate) fault: String,
}

pub(crate) static SETTINGS: LazyLock<Settings> = LazyLock::new(|| {
    let gpus = setting("STAND_IN_GPUS", 2);
    let mut visible: Vec<usize> = match env::var("CUDA_VISIBLE_DEVICES") {
        // The list ends at its first entry that names no GPU.
        Ok(list) => list
            .split(',')
            .map_while(|entry| entry.trim().parse().ok().filter(|&number| number < gpus))
            .collect(),
        Err(_) => (0..gpus).collect(),
    };
    let lost = env::var_os("STAND_IN_LOST").and_then(|path| std::fs::read_to_string(path).ok());
    visible.retain(|gpu| lost.as_deref().map(str::trim) != Some(&gpu.to_string()));
    Settings {
        visible,
        driver: setting("STAND_IN_DRIVER", Version((12, 0))).0,
        capability: setting("STAND_IN_CAPABILITY", Version((8, 6))).0,
        memory_bytes: setting::<usize>("STAND_IN_MEMORY_MIB", 8192) << 20,
        inline_bytes: setting("STAND_IN_INLINE_BYTES", 64 << 10),
        is_dry: setting::<u8>("STAND_IN_DRY", 0) != 0,
        fault: setting("STAND_IN_FAULT", String::new()),
    }
});

fn setting<T: FromStr>(name: &str, default: T) -> T {
    let Ok(text) = env::var(name) else { return default };
    text.parse()
        .unwrap_or_else(|_| panic!("invalid {name} `{text}`; see docs/internals/stand-in.md"))
}

/// A version, written as in `12.4`.
pub(crate) struct Version(pub(crate) (i32, i32));

impl FromStr for Version {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (major, minor) = text.split_once('.').unwrap_or((text, "0"));
        Ok(Self((major.parse()?, minor.parse()?)))
    }
}

impl Settings {
    pub(crate) fn has_tensor_cores(&self) -> bool {
        self.capability >= (8, 0)
    }
}
