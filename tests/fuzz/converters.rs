//! The fuzz targets of `import`, `rules test` and the store's migration. The first two read files, so
//! their input is written to a temporary directory.

use std::{collections::BTreeMap, fs};

use rusqlite::{Connection, params_from_iter, types::Value as SqlValue};
use serde_json::{Map, Value};
use stackproof::{
    import::{self, Conversion},
    rules,
    store::migration,
};
use tempfile::TempDir;

use super::targets::TargetResult;

/// Writes the parts of `input`, which are separated by form feeds, to the files `names`.
fn write_files(input: &[u8], names: &[&str]) -> std::io::Result<TempDir> {
    let directory = tempfile::tempdir()?;
    for (name, content) in names.iter().zip(input.split(|&byte| byte == b'\x0c')) {
        fs::write(directory.path().join(name), content)?;
    }
    Ok(directory)
}

fn render_conversion(conversion: &Conversion) -> String {
    conversion.list_report_lines().fold(conversion.render_document(), |text, line| text + &line)
}

pub fn fuzz_gatus(input: &[u8]) -> TargetResult {
    let directory = write_files(input, &["a.yml", "b.yml"])?;
    Ok(render_conversion(&import::gatus::convert(directory.path())?))
}

pub fn fuzz_blackbox(input: &[u8]) -> TargetResult {
    if String::from_utf8_lossy(input).contains("files") {
        return Err("`files` would open other paths".into());
    }
    let directory = write_files(input, &["blackbox.yml", "prometheus.yml"])?;
    Ok(render_conversion(&import::blackbox::convert(directory.path(), None)?))
}

/// `input` is a JSON object with the rows of each table. Each row is inserted with its own columns.
pub fn fuzz_uptime_kuma(input: &[u8]) -> TargetResult {
    let tables: BTreeMap<String, Vec<Map<String, Value>>> = serde_json::from_slice(input)?;
    let directory = tempfile::tempdir()?;
    let connection = Connection::open(directory.path().join("kuma.db"))?;
    connection.execute_batch("PRAGMA synchronous = OFF; PRAGMA journal_mode = OFF")?;
    let quote = |name: &String| format!("`{}`", name.replace('`', "``"));
    for (table, rows) in &tables {
        let columns =
            Vec::from_iter(std::collections::BTreeSet::from_iter(rows.iter().flat_map(Map::keys)));
        let column_list = Vec::from_iter(columns.iter().copied().map(quote)).join(",");
        connection.execute(&format!("CREATE TABLE {} ({column_list})", quote(table)), [])?;
        let placeholders = vec!["?"; columns.len()].join(",");
        for row in rows {
            let cells = columns.iter().map(|column| match row.get(*column) {
                None | Some(Value::Null) => SqlValue::Null,
                Some(Value::String(text)) => text.clone().into(),
                Some(value) => value
                    .as_i64()
                    .map(SqlValue::from)
                    .or(value.as_f64().map(SqlValue::from))
                    .unwrap_or_else(|| value.to_string().into()),
            });
            connection.execute(
                &format!("INSERT INTO {} VALUES ({placeholders})", quote(table)),
                params_from_iter(cells),
            )?;
        }
    }
    Ok(render_conversion(&import::uptime_kuma::convert(directory.path())?))
}

/// `input` is a rule file, and a test file without its `rule_files`.
pub fn fuzz_rule_test(input: &[u8]) -> TargetResult {
    let text = String::from_utf8_lossy(input).replacen('\x0c', "\x0crule_files: [rules.yml]\n", 1);
    let directory = write_files(text.as_bytes(), &["rules.yml", "test.yml"])?;
    let test_count = rules::run_tests(&directory.path().join("test.yml"), None)
        .map_err(|lines| lines.concat())?;
    Ok(format!("{test_count} passed"))
}

/// `input` is a state export of format 1.
pub fn fuzz_migration(input: &[u8]) -> TargetResult {
    Ok(migration::migrate_export(serde_json::from_slice(input)?)
        .ok_or("the export is corrupt")?
        .to_string())
}
