//! The CUDA source files of Consort's own kernels, each compiled on first use.

/// One file of kernels.
#[derive(Clone, Copy)]
pub(super) struct Source {
    pub(super) name: &'static str,
    /// The text of the headers that the file needs, besides `prelude.cuh`.
    headers: &'static [&'static str],
    body: &'static str,
}

macro_rules! sources {
    ($($constant:ident $name:literal $($header:literal)*,)*) => {
        $(pub(super) const $constant: Source =
            Source {
                name: $name,
                headers: &[$(include_str!(concat!("kernels/", $header))),*],
                body: include_str!(concat!("kernels/", $name)),
            };)*
        pub(super) const ALL: &[Source] = &[$($constant),*];
    };
}

sources! {
    ADAM "adam.cu",
    ATTENTION "attention.cu",
    BROADCAST "broadcast.cu",
    COPY "copy.cu",
    DISTANCE "distance.cu",
    ELEMENTWISE "elementwise.cu",
    FILTER "filter.cu",
    FUSED_ATTENTION "fused_attention.cu" "tensor_cores.cuh",
    LAYER_NORM "layer_norm.cu",
    LINEAR "linear.cu",
    LSTM "lstm.cu" "sequences.cuh" "lstm.cuh",
    NORM "norm.cu",
    PERSISTENT_LSTM "persistent_lstm.cu" "tensor_cores.cuh" "sequences.cuh" "lstm.cuh",
    POLAR "polar.cu",
    QUANTILE "quantile.cu",
    SCAN "scan.cu" "sequences.cuh",
    STFT "stft.cu",
    TABLES "tables.cu",
    TALLY "tally.cu",
}

impl Source {
    /// The full source for the compiler: prelude, headers and body.
    pub(super) fn text(self) -> String {
        let (prelude, headers) = (include_str!("kernels/prelude.cuh"), self.headers.concat());
        format!("{prelude}{headers}#line 1 \"{}\"\n{}", self.name, self.body)
    }

    pub(super) fn needs_tensor_cores(self) -> bool {
        self.headers.iter().any(|header| header.contains("mma.sync"))
    }

    pub(super) fn kernels(self) -> impl Iterator<Item = &'static str> {
        self.body.lines().filter_map(|line| line.strip_prefix("KERNEL ")?.split('(').next())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_file_of_kernels_is_listed() {
        let folder = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src/gpu/kernels"));
        let mut files = Vec::from_iter(folder.unwrap().map(|file| file.unwrap().file_name()));
        files.retain(|name| name.to_string_lossy().ends_with(".cu"));
        files.sort();
        assert_eq!(files, Vec::from_iter(super::ALL.iter().map(|source| source.name)));
    }
}
