//! The committed C header is what cbindgen makes of the source.
//! `UPDATE_HEADER=1 cargo test --test header` rewrites it.

use std::fs;
use std::path::Path;

/// cbindgen gives a comment of one line three.
fn compact(header: &str) -> String {
    let mut lines: Vec<String> = Vec::new();
    for line in header.lines() {
        match &mut lines[..] {
            [.., open, text] if open.trim() == "/**" && line.trim() == "*/" => {
                *open += &format!("{} */", text.trim_start().trim_start_matches('*'));
                lines.pop();
            }
            _ => lines.push(line.into()),
        }
    }
    lines.join("\n") + "\n"
}

/// Copies a tree of sources with the feature `capi` applied, since cbindgen ignores `cfg_attr`.
fn copy_exported(from: &Path, to: &Path) {
    if from.is_dir() {
        fs::create_dir_all(to).unwrap();
        for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
            copy_exported(&entry.path(), &to.join(entry.file_name()));
        }
    } else {
        let export = r#"cfg_attr(feature = "capi", unsafe(no_mangle))"#;
        let source = fs::read_to_string(from).unwrap();
        fs::write(to, source.replace(export, "unsafe(no_mangle)")).unwrap();
    }
}

fn generate(root: &Path) -> String {
    let config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    let ffi = Path::new(env!("CARGO_TARGET_TMPDIR")).join("ffi");
    copy_exported(&root.join("src/ffi"), &ffi);
    let builder = cbindgen::Builder::new().with_config(config);
    let builder = builder.with_src(root.join("abi/src/lib.rs")).with_src(ffi.join("mod.rs"));
    let mut header = Vec::new();
    builder.generate().unwrap().write(&mut header);
    let header = compact(&String::from_utf8(header).unwrap()).replace("[MAX_", "[DIST_MAX_");
    ["MAX_", "CHIP_", "SUB_"].iter().fold(header, |header, start| {
        header.replace(&format!("#define {start}"), &format!("#define DIST_{start}"))
    })
}

#[test]
fn the_header_is_current() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let path = root.join("include/distworker/distworker.h");
    let header = generate(root);
    if std::env::var_os("UPDATE_HEADER").is_some() {
        fs::write(&path, &header).unwrap();
    }
    let committed = fs::read_to_string(&path).unwrap();
    assert!(committed == header, "stale: run `UPDATE_HEADER=1 cargo test --test header`");
}

#[test]
fn the_header_has_the_version_of_the_crate() {
    let header = include_str!("../include/distworker/distworker.h");
    for (part, value) in
        ["MAJOR", "MINOR", "PATCH"].iter().zip(env!("CARGO_PKG_VERSION").split('.'))
    {
        assert!(header.contains(&format!("#define DIST_VERSION_{part} {value}\n")), "{part}");
    }
}
