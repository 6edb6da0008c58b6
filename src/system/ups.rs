//! Reads each UPS from its Network UPS Tools server, with the protocol of RFC 9271.

use std::{collections::BTreeSet, io, time::Duration};

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};

use super::collect::{Collected, MAX_LIST_LENGTH, read_host_file};
use crate::util::format_root_cause;

const MONITOR_FILES: [&str; 2] = ["/etc/nut/upsmon.conf", "/etc/ups/upsmon.conf"];
const DEFAULT_PORT: u16 = 3493;
const LOCAL_SERVER: &str = "localhost:3493";
const QUERY_TIMEOUT: Duration = Duration::from_secs(4);
const MAX_RESPONSE_BYTES: u64 = 1 << 20;

/// The `ups` section of a report.
#[derive(Clone, Serialize, Deserialize)]
pub struct UpsSection {
    pub devices: Vec<UpsReport>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct UpsReport {
    /// The name in NUT, followed by `@HOST:PORT` unless the server is local.
    pub name: String,
    /// The flags in `ups.status`, such as `OB LB`.
    pub status: Option<String>,
    pub charge_percent: Option<f64>,
    pub runtime_seconds: Option<f64>,
    /// Whether the server has lost contact with the UPS or its driver.
    pub is_stale: bool,
    pub read_error: Option<String>,
}

/// Reads each UPS that `upsmon` monitors, and each that a local server has.
pub async fn collect() -> Collected<UpsSection> {
    let settings = MONITOR_FILES.iter().filter_map(|file| read_host_file(file).ok());
    let mut addresses: BTreeSet<_> = settings.flat_map(|text| parse_monitored(&text)).collect();
    let local_list = send_query(LOCAL_SERVER, "LIST UPS").await.unwrap_or_default();
    let local_names =
        local_list.lines().filter_map(|line| line.strip_prefix("UPS ")?.split(' ').next());
    addresses.extend(local_names.map(|name| (name.into(), LOCAL_SERVER.into())));
    let queries =
        addresses.iter().take(MAX_LIST_LENGTH).map(|(name, server)| read_ups(name, server));
    Ok(UpsSection { devices: join_all(queries).await })
}

/// Returns the name and the server of each `MONITOR` line in `settings`.
pub fn parse_monitored(settings: &str) -> Vec<(String, String)> {
    let parse_line = |line: &str| {
        let mut words = line.split_whitespace();
        words.next().filter(|keyword| keyword.eq_ignore_ascii_case("MONITOR"))?;
        let address = words.next()?.trim_matches('"');
        let (name, host) = address.split_once('@').unwrap_or((address, "localhost"));
        let host = host.replace("127.0.0.1", "localhost");
        let has_port = host.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
        Some((name.into(), if has_port { host } else { format!("{host}:{DEFAULT_PORT}") }))
    };
    settings.lines().filter_map(parse_line).collect()
}

async fn read_ups(name: &str, server: &str) -> UpsReport {
    let report = match send_query(server, &format!("LIST VAR {name}")).await {
        Ok(response) => parse_variables(&response),
        Err(error) => UpsReport {
            read_error: Some(format!("{server} cannot be reached: {}", format_root_cause(&error))),
            ..UpsReport::default()
        },
    };
    UpsReport {
        name: if server == LOCAL_SERVER { name.into() } else { format!("{name}@{server}") },
        ..report
    }
}

/// Parses lines such as `VAR myups battery.charge "100"`, or an error.
pub fn parse_variables(response: &str) -> UpsReport {
    let get_variable = |name: &str| {
        response.lines().find_map(|line| match line.splitn(4, ' ').collect::<Vec<_>>()[..] {
            ["VAR", _, variable, value] if variable == name => Some(value.trim_matches('"')),
            _ => None,
        })
    };
    let get_number =
        |name| get_variable(name)?.parse().ok().filter(|number: &f64| number.is_finite());
    let error = response.lines().next().and_then(|line| line.strip_prefix("ERR "));
    UpsReport {
        name: String::new(),
        status: get_variable("ups.status").map(String::from),
        charge_percent: get_number("battery.charge"),
        runtime_seconds: get_number("battery.runtime"),
        is_stale: matches!(error, Some("DATA-STALE" | "DRIVER-NOT-CONNECTED")),
        read_error: error.map(|code| format!("the server responds with {code}")),
    }
}

async fn send_query(server: &str, command: &str) -> io::Result<String> {
    let exchange = async {
        let mut stream = TcpStream::connect(server).await?;
        // `LOGOUT` makes the server close the connection after the response.
        stream.write_all(format!("{command}\nLOGOUT\n").as_bytes()).await?;
        let mut response = Vec::new();
        stream.take(MAX_RESPONSE_BYTES).read_to_end(&mut response).await?;
        Ok(String::from_utf8_lossy(&response).into_owned())
    };
    timeout(QUERY_TIMEOUT, exchange).await?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parse_monitored_normalizes_each_address_form() {
        let settings = "# MONITOR off@host 1 u p\r\nMONITOR a 1 u p primary\r\n\r\n  monitor \"b@127.0.0.1\" 1 u p\nMONITOR c@[::1] 1\nMONITOR d@nas:3494 1";
        let addresses =
            parse_monitored(settings).into_iter().map(|(name, server)| format!("{name}@{server}"));
        assert_eq!(
            Vec::from_iter(addresses),
            ["a@localhost:3493", "b@localhost:3493", "c@[::1]:3493", "d@nas:3494"]
        );
    }
}
