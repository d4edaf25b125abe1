//! Folders of songs, each of which is a folder of stems.

mod listing;
mod song;
mod training;
mod validation;

pub use listing::find_audio_files;
pub use training::{StemFolders, StemOptions};
pub use validation::{Song, ValidationSongs};
