//! The committed headers of the CPU device are what cbindgen makes of its source.

use std::fs;
use std::path::{Path, PathBuf};

struct Header {
    /// Under `include`.
    path: &'static str,
    about: &'static str,
    /// Files and directories under `dropins`.
    sources: &'static [&'static str],
    /// Types that no function names.
    types: &'static str,
    before: &'static str,
    after: &'static str,
}

const RUNTIME: Header = Header {
    path: "ascend/runtime/rt.h",
    about: "libruntime.so of the CPU device.
 *
 * Each function returns 0 or an ACL_ERROR_RT_ code. Any thread may call any of them; the device and
 * the context are per thread. A pointer is borrowed for the call unless the function says otherwise.",
    sources: &["cann/src/layouts.rs", "runtime/src/api/rt"],
    types: "ReporterData rtCondition_t rtCtxMode_t rtFloatOverflowMode_t rtLabelDevInfo \
            rtLimitType_t rtMemcpyKind_t rtProfCommandHandle_t rtSwitchDataType_t",
    before: "#include \"../acl/error_codes/rt_error_codes.h\"

#ifdef __cplusplus
#define RT_OPTIONAL = 0
#else
#define RT_OPTIONAL
#endif

typedef struct rtSmDesc_t rtSmDesc_t;",
    after: "",
};

const ACL: Header = Header {
    path: "ascend/acl/acl.h",
    about: "libascendcl.so of the CPU device. runtime/rt.h describes the calls that begin with rt,
 * whose streams, events and memory are the same.",
    sources: &["runtime/src/api/acl"],
    types: "aclprofAicoreMetrics aclrtFloatOverflowMode aclrtMemGranularityOptions \
            aclrtMemMallocPolicy aclrtMemcpyKind acltdtQueueRouteQueryMode",
    before: "#include \"error_codes/rt_error_codes.h\"",
    after: "",
};

const KERNEL: Header = Header {
    path: "distworker/cpu_kernel.h",
    about: "a kernel for the CPU device. It links to nothing:
 *
 *   DIST_KERNEL(fill) { ((int *)dist_block_pointer(block, 0))[block->index] = 1; return 0; }
 *   cc -shared -fPIC -O2 fill.c -o fill.o",
    sources: &["runtime/src/block.rs"],
    types: "DistBlock DistKernelFn",
    before: "#include <string.h>",
    after: r#"/** Begins the definition of an exported `DistKernelFn`, whose parameter is `block`. */
#ifdef __cplusplus
#define DIST_KERNEL(name) extern "C" DIST_KERNEL_(name)
#else
#define DIST_KERNEL(name) DIST_KERNEL_(name)
#endif
#define DIST_KERNEL_(name) \
  __attribute__((visibility("default"))) int32_t name(__attribute__((unused)) const DistBlock *block)

/** The 8-byte argument number `slot`. It traps if the launch has no such argument. */
static inline uint64_t dist_block_value(const DistBlock *block, size_t slot) {
  uint64_t value;
  if (slot >= block->args_bytes / 8) __builtin_trap();
  memcpy(&value, (const char *)block->args + 8 * slot, 8);
  return value;
}

/** The same as an address: a buffer, the tiling data or a tensor list. */
static inline void *dist_block_pointer(const DistBlock *block, size_t slot) {
  return (void *)(uintptr_t)dist_block_value(block, slot);
}
"#,
};

const STREAM: Header = Header {
    path: "distworker/cpu_stream.h",
    about: "what the CPU device's libruntime.so has besides Ascend's interface.
 * With it another library adds its own tasks to streams and models.",
    sources: &["runtime/src/api/cpu_stream.rs"],
    types: "",
    before: "",
    after: "",
};

fn frame(path: &str, about: &str, body: &str) -> String {
    let guard = path.to_uppercase().replace(['/', '.'], "_").replace("ASCEND", "DISTWORKER");
    format!(
        "/* distworker: {about}\n *\n * Generated from dropins/; do not edit.\n \
         * SPDX-License-Identifier: Apache-2.0 */\n\n\
         #ifndef {guard}\n#define {guard}\n\n{}\n\n#endif  /* {guard} */\n",
        body.trim()
    )
}

/// The files at `path`, in the order of their names.
fn files(path: PathBuf) -> Vec<PathBuf> {
    let Ok(entries) = fs::read_dir(&path) else { return vec![path] };
    let mut files: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
    files.retain(|file| !file.ends_with("mod.rs"));
    files.sort();
    files
}

/// The function that a line with `alias!` defines, and any other line as it is.
fn expand_alias(line: &str) -> String {
    let alias = || line.strip_prefix("alias!(")?.strip_suffix(");")?.split_once(" => ");
    alias().map_or(line.into(), |(function, target)| {
        format!("/// As `{target}`.\npub extern \"C\" fn {function} -> aclError {{}}")
    })
}

/// `source` as C sees it: `c_enums!` is expanded, the wrappers of `api/args.rs` are plain types, and
/// ACL's calls, which `libascendcl.so` reaches through a table, are exported.
fn as_exported(source: &str) -> String {
    let lines = source.lines().filter(|line| !line.starts_with("//!") && !line.starts_with("#!["));
    let mut text = lines.map(expand_alias).collect::<Vec<_>>().join("\n");
    text = text.replace("\nc_enums! {", "\nmod enums {");
    text = text.replace("    pub enum", "#[repr(C)] pub enum");
    for (wrapper, plain) in [("Enum<", ""), ("Out<", "*mut "), ("In<", "*const ")] {
        while let Some((before, rest)) = text.split_once(wrapper) {
            text = format!("{before}{plain}{}", rest.replacen('>', "", 1));
        }
    }
    text.replace("pub extern \"C\" fn acl", "#[unsafe(no_mangle)] pub extern \"C\" fn acl") + "\n"
}

fn generate(root: &Path, header: &Header) -> String {
    let mut config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    (config.header, config.include_guard) = (None, None);
    config.after_includes = Some(header.before.into());
    config.export = Default::default();
    config.export.include = header.types.split_whitespace().map(String::from).collect();
    let sources = header.sources.iter().flat_map(|path| files(root.join("dropins").join(path)));
    let source: String = sources.map(|it| as_exported(&fs::read_to_string(it).unwrap())).collect();
    let joined = Path::new(env!("CARGO_TARGET_TMPDIR")).join("cpu_device_header.rs");
    fs::write(&joined, source).unwrap();
    let mut text = Vec::new();
    cbindgen::Builder::new()
        .with_config(config)
        .with_src(joined)
        .generate()
        .unwrap()
        .write(&mut text);
    let text = String::from_utf8(text).unwrap();
    let text = text.replace("uint64_t rtError_t", "int32_t rtError_t");
    let text = text.replace("uint16_t _module)", "uint16_t module_id RT_OPTIONAL)");
    // Rust marks the parameters that have no effect.
    let lines = text.lines().map(|line| match line.starts_with('#') {
        true => line.into(),
        false => line.replace(" _", " ").replace("*_", "*"),
    });
    let body = lines.collect::<Vec<String>>().join("\n");
    frame(header.path, header.about, &format!("{}\n\n{}", body.trim(), header.after))
}

/// Each header's path under `include`, and its text.
fn all(root: &Path) -> Vec<(&'static str, String)> {
    let codes = cann::code::NAMES.iter();
    let codes = codes.map(|(code, name)| format!("#define {} {code}\n", name.to_string_lossy()));
    let body = format!("#define ACL_RT_SUCCESS 0\n{}", codes.collect::<String>());
    let path = "ascend/acl/error_codes/rt_error_codes.h";
    let generated = [RUNTIME, ACL, KERNEL, STREAM].map(|it| (it.path, generate(root, &it)));
    [(path, frame(path, "the runtime's error codes.", &body))]
        .into_iter()
        .chain(generated)
        .collect()
}

#[test]
fn the_headers_of_the_cpu_device_are_current() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    for (name, text) in all(root) {
        let path = root.join("include").join(name);
        if std::env::var_os("UPDATE_HEADER").is_some() {
            fs::write(&path, &text).unwrap();
        }
        let committed = fs::read_to_string(&path).unwrap();
        assert!(
            committed == text,
            "{name} is stale: run `UPDATE_HEADER=1 cargo test --test device_headers`"
        );
    }
}
