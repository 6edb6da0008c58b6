//! Fuzzes the target named by `FUZZ_TARGET`, after writing its seeds to the directory `FUZZ_CORPUS`.
//! Lists the targets if `FUZZ_TARGET` is unset.

#![no_main]

mod converters;
mod seeds;
mod targets;
#[path = "../it/support/test_data.rs"]
mod test_data;

use std::{env, fs, path::Path, process, sync::LazyLock};

use targets::{TARGETS, Target};
use test_data::get_test_data_path;

const PROJECT_ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let Ok(name) = env::var("FUZZ_TARGET") else {
        TARGETS.iter().for_each(|target| println!("{}", target.name));
        process::exit(0);
    };
    TARGETS.iter().find(|target| target.name == name).unwrap_or_else(|| {
        eprintln!("FUZZ_TARGET: unknown target `{name}`");
        process::exit(2)
    })
});

fn write_seeds(target: &Target) {
    let Some(corpus_directory) = env::var_os("FUZZ_CORPUS") else { return };
    for (index, seed) in (target.load_seeds)().iter().enumerate() {
        let path = Path::new(&corpus_directory).join(format!("seed-{index}"));
        fs::write(path, seed).expect("FUZZ_CORPUS should be a writable directory");
    }
}

libfuzzer_sys::fuzz_target!(init: write_seeds(&TARGET), |input: &[u8]| drop((TARGET.run)(input)));
