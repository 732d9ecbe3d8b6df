//! Rank tables of every version, as people write them. Ranks meet on this host or through MPI, so
//! addresses are never read.

use std::io::Read;
use std::path::Path;

use serde_json::Value;
use sys::limits::MAX_RANKS;

use crate::result::{Result, ensure, failure};

const MAX_FILE_BYTES: u64 = 16 << 20;

/// One rank as the file lists it.
struct Entry<'a> {
    /// Such as `server_list[0].device[1]`.
    path: String,
    /// `None` in the oldest tables, where ranks are numbered as they come.
    rank: Option<&'a Value>,
    server: &'a Value,
    device: &'a Value,
}

/// By rank, its server and its device: what two files must share to be one table.
pub type Table = Vec<[String; 2]>;

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), |text| text.trim().into())
}

/// The items of the list `key`, each with its path.
fn items<'a>(parent: &'a Value, path: &str, key: &str) -> Result<Vec<(String, &'a Value)>> {
    let path = if path.is_empty() { key.into() } else { format!("{path}.{key}") };
    let list = parent[key].as_array().ok_or_else(|| failure!(PARA, "{path} is not a list"))?;
    Ok(list.iter().enumerate().map(|(at, item)| (format!("{path}[{at}]"), item)).collect())
}

fn entries(root: &Value) -> Result<Vec<Entry<'_>>> {
    let mut entries = Vec::new();
    let mut add = |path, rank, server, device| entries.push(Entry { path, rank, server, device });
    if root.get("rank_list").is_some() {
        for (path, it) in items(root, "", "rank_list")? {
            add(path, Some(&it["rank_id"]), &it["server_id"], &it["device_id"]);
        }
    } else if root.get("server_list").is_some() {
        for (path, server) in items(root, "", "server_list")? {
            for (path, it) in items(server, &path, "device")? {
                add(path, Some(&it["rank_id"]), &server["server_id"], &it["device_id"]);
            }
        }
    } else {
        let has_groups = root.get("group_list").is_some();
        ensure!(has_groups, PARA, "it has no server_list, rank_list or group_list");
        for (path, group) in items(root, "", "group_list")? {
            for (path, instance) in items(group, &path, "instance_list")? {
                for (path, it) in items(instance, &path, "devices")? {
                    let rank = it.get("rank_id").or(instance.get("rank_id"));
                    add(path, rank, &instance["server_id"], &it["device_id"]);
                }
            }
        }
    }
    Ok(entries)
}

fn parse(bytes: &[u8]) -> Result<Table> {
    let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let root: Value =
        serde_json::from_slice(json).map_err(|cause| failure!(PARA, "it is not JSON: {cause}"))?;
    if let Some(status) = root.get("status") {
        ensure!(text(status) == "completed", PARA, "its status is {status}, not \"completed\"");
    }
    let entries = entries(&root)?;
    let size = entries.len();
    let is_within = (1..=MAX_RANKS as usize).contains(&size);
    ensure!(is_within, PARA, "it lists {size} ranks; the limit is 1 to {MAX_RANKS}");
    let mut by_rank: Vec<Option<&Entry<'_>>> = vec![None; size];
    let mut stray = None;
    for (place, entry) in entries.iter().enumerate() {
        let path = &entry.path;
        let rank = match entry.rank {
            None => place,
            Some(Value::Null) => return Err(failure!(PARA, "{path} has no rank_id")),
            Some(rank) => (text(rank).parse())
                .map_err(|_| failure!(PARA, "{path} has rank_id {rank}, which is no rank"))?,
        };
        match by_rank.get_mut(rank) {
            Some(Some(first)) => {
                return Err(failure!(PARA, "{path} repeats rank {rank} of {}", first.path));
            }
            Some(free) => *free = Some(entry),
            None => stray = Some((path, rank)),
        }
    }
    if let (Some((path, rank)), Some(missing)) = (stray, by_rank.iter().position(Option::is_none)) {
        return Err(failure!(PARA, "rank {missing} is missing: {path} has rank {rank}, of {size}"));
    }
    if let Some(count) = root.get("rank_count").map(text) {
        ensure!(
            count.parse() == Ok(size),
            PARA,
            "rank_count is {count}, but it lists {size} ranks"
        );
    }
    Ok(by_rank.into_iter().flatten().map(|it| [text(it.server), text(it.device)]).collect())
}

pub fn load(path: &Path) -> Result<Table> {
    let read = || {
        let mut bytes = Vec::new();
        let failed = |cause| failure!(OPEN_FILE_FAILURE, "{cause}");
        // Opening a pipe could wait for ever.
        ensure!(path.metadata().map_err(failed)?.is_file(), OPEN_FILE_FAILURE, "it is not a file");
        let file = std::fs::File::open(path).map_err(failed)?;
        let length = file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes).map_err(failed)?;
        ensure!(
            length as u64 <= MAX_FILE_BYTES,
            PARA,
            "it passes the limit of {MAX_FILE_BYTES} bytes"
        );
        parse(&bytes)
    };
    read().map_err(|mut why| {
        why.reason = format!("rank table {}: {}", path.display(), why.reason);
        why
    })
}
