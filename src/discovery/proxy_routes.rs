//! Reads the routes that a container declares for Traefik or caddy-docker-proxy.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::LazyLock,
};

use regex::Regex;
use serde::{Deserialize, Serialize};
use url::{Host, Url};

const MAX_ROUTE_COUNT: usize = 20;

/// A reverse proxy that is configured by container labels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ProxyKind {
    Traefik,
    Caddy,
}

impl ProxyKind {
    /// `image` is a lower-case image name without a tag.
    pub fn from_image(image: &str) -> Option<Self> {
        match image.rsplit('/').next()? {
            "traefik" => Some(Self::Traefik),
            name => name.contains("caddy").then_some(Self::Caddy),
        }
    }
}

/// How a route is served.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RouteSecurity {
    Plaintext,
    /// With a certificate that may be self-signed or from a private CA.
    AnyCertificate,
    /// With a certificate that the proxy obtains from a public CA.
    PublicCertificate,
}

/// A host name and path that a reverse proxy forwards to a container.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ProxyRoute {
    pub proxy: ProxyKind,
    pub host: String,
    pub path: String,
    pub security: RouteSecurity,
    /// The port in the proxy's container.
    pub port: u16,
}

/// Returns the routes in `labels` that a request can be derived from. Of those with the same host
/// and path, only the most secure is returned, because the others usually redirect to it.
pub fn list_proxy_routes(labels: &BTreeMap<&str, &str>) -> Vec<ProxyRoute> {
    let labels: BTreeMap<_, _> =
        labels.iter().map(|(name, &value)| (name.to_lowercase(), value)).collect();
    let routes: BTreeSet<_> = (labels.iter())
        .flat_map(|(name, value)| {
            let traefik_routes = parse_traefik_router(name, value, &labels).unwrap_or_default();
            traefik_routes.into_iter().chain(parse_caddy_site(name, value, &labels))
        })
        .filter(|route| is_literal_domain(&route.host))
        .collect();
    let mut routes: Vec<_> = routes.into_iter().rev().collect();
    routes.dedup_by(|left, right| (&left.host, &left.path) == (&right.host, &right.path));
    routes.truncate(MAX_ROUTE_COUNT);
    routes
}

/// Whether `host` is a domain name, without a wildcard or a template.
fn is_literal_domain(host: &str) -> bool {
    host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-".contains(&byte))
        && matches!(Host::parse(host), Ok(Host::Domain(_)))
}

/// Returns `None` unless the label `name` is the rule of a router on a conventional entry point.
fn parse_traefik_router(
    name: &str,
    rule: &str,
    labels: &BTreeMap<String, &str>,
) -> Option<Vec<ProxyRoute>> {
    let router =
        name.strip_suffix(".rule").filter(|_| name.starts_with("traefik.http.routers."))?;
    let get_option =
        |option: &str| labels.get(&format!("{router}.{option}")).map(|value| value.to_lowercase());
    if labels.get("traefik.enable").is_some_and(|value| value.eq_ignore_ascii_case("false")) {
        return None;
    }
    let entry_points = get_option("entrypoints");
    let has_entry_point = |names: &[&str]| {
        entry_points
            .iter()
            .flat_map(|list| list.split(','))
            .any(|name| names.contains(&name.trim()))
    };
    let tls_prefix = format!("{router}.tls.");
    let has_tls_option = get_option("tls").is_some_and(|value| value != "false")
        || labels.keys().any(|name| name.starts_with(&tls_prefix));
    // An entry point can enable TLS without a label.
    let is_tls = has_entry_point(&["websecure", "web-secure", "https"])
        || (has_tls_option && entry_points.is_none());
    let (security, port) = match get_option("tls.certresolver") {
        Some(_) if is_tls => (RouteSecurity::PublicCertificate, 443),
        None if is_tls => (RouteSecurity::AnyCertificate, 443),
        _ if !has_tls_option && (entry_points.is_none() || has_entry_point(&["web", "http"])) => {
            (RouteSecurity::Plaintext, 80)
        }
        _ => return None,
    };
    let build_route =
        |(host, path)| ProxyRoute { proxy: ProxyKind::Traefik, host, path, security, port };
    Some(parse_traefik_rule(rule).into_iter().map(build_route).collect())
}

/// Returns the host and path of each alternative of `rule` that has only `Host`, `Path` and
/// `PathPrefix` matchers. Nested alternatives yield nothing.
fn parse_traefik_rule(rule: &str) -> Vec<(String, String)> {
    static MATCHER: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"^(Host|Path|PathPrefix)\(([^(){}]*)\)$").expect("the pattern is a constant")
    });
    let parse_alternative = |alternative: &str| {
        let mut hosts = Vec::new();
        let mut path = "/";
        for matcher in alternative.split("&&") {
            let (_, [function, arguments]) = MATCHER.captures(matcher.trim())?.extract();
            let mut arguments =
                arguments.split(',').map(|argument| argument.trim_matches([' ', '`', '"']));
            match function {
                "Host" => hosts.extend(arguments),
                _ => path = arguments.next().filter(|path| path.starts_with('/'))?,
            }
        }
        Some(Vec::from_iter(hosts.into_iter().map(|host| (host.to_lowercase(), path.to_owned()))))
    };
    let alternatives = rule.split("||");
    if alternatives.clone().any(|text| text.matches('(').count() != text.matches(')').count()) {
        return Vec::new();
    }
    alternatives.filter_map(parse_alternative).flatten().collect()
}

/// Returns a route for each of `addresses`, if the label `name` starts a site that is proxied as a whole.
fn parse_caddy_site(
    name: &str,
    addresses: &str,
    labels: &BTreeMap<String, &str>,
) -> Vec<ProxyRoute> {
    const PRIVATE_SUFFIXES: [&str; 4] = ["localhost", ".local", ".internal", ".home.arpa"];
    let is_site = name == "caddy"
        || name.strip_prefix("caddy_").is_some_and(|index| index.parse::<u32>().is_ok());
    let get_directive = |directive: &str| labels.get(&format!("{name}.{directive}"));
    if !is_site || get_directive("reverse_proxy").is_none_or(|value| value.starts_with(['/', '@']))
    {
        return Vec::new();
    }
    // An email address is the ACME account. Any other argument selects a certificate.
    let has_own_certificate = get_directive("tls").is_some_and(|value| !value.contains('@'));
    let parse_address = |address: &str| {
        let scheme = if address.ends_with(":80") { "http" } else { "https" };
        let url = if address.contains("://") {
            Url::parse(address)
        } else {
            Url::parse(&format!("{scheme}://{address}"))
        };
        let url = url.ok()?;
        let host = url.host_str()?.to_owned();
        let security = match url.scheme() {
            "http" => RouteSecurity::Plaintext,
            _ if has_own_certificate
                || PRIVATE_SUFFIXES.iter().any(|suffix| host.ends_with(suffix)) =>
            {
                RouteSecurity::AnyCertificate
            }
            _ => RouteSecurity::PublicCertificate,
        };
        Some(ProxyRoute {
            proxy: ProxyKind::Caddy,
            host,
            path: "/".into(),
            security,
            port: url.port_or_known_default()?,
        })
    };
    addresses.split([',', ' ']).filter_map(parse_address).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `labels` are `NAME=VALUE` pairs separated by `;`. `R.` abbreviates the prefix of a Traefik router.
    fn format_routes(labels: &str) -> String {
        let labels = labels.replace("R.", "traefik.http.routers.app.");
        let labels = labels.split(';').filter_map(|label| label.split_once('=')).collect();
        let routes = list_proxy_routes(&labels).into_iter().rev();
        Vec::from_iter(routes.map(|route| {
            format!("{}:{}{} {:?}", route.host, route.port, route.path, route.security)
        }))
        .join(", ")
    }

    #[test]
    fn list_proxy_routes_derives_host_port_path_and_security() {
        for (labels, expected) in [
            ("R.rule=Host(`A.test`)", "a.test:80/ Plaintext"),
            ("R.rule=Host(`a.test`);R.entryPoints=web,websecure", "a.test:443/ AnyCertificate"),
            (
                "R.rule=Host(`a.test`) && PathPrefix(`/x`);R.tls.certResolver=le",
                "a.test:443/x PublicCertificate",
            ),
            ("R.rule=Host(`a.test`,`b.test`)", "a.test:80/ Plaintext, b.test:80/ Plaintext"),
            ("R.rule=Host(`a.test`) || Host(`b.test`) && Method(`PUT`)", "a.test:80/ Plaintext"),
            (
                "R.rule=Host(`a.test`);R.tls=true;traefik.http.routers.b.rule=Host(`a.test`)",
                "a.test:443/ AnyCertificate",
            ),
            (
                "caddy=a.test, http://b.test:81;caddy.reverse_proxy={{upstreams}}",
                "a.test:443/ PublicCertificate, b.test:81/ Plaintext",
            ),
            (
                "caddy_1=a.test;caddy_1.reverse_proxy=x;caddy_1.tls=internal",
                "a.test:443/ AnyCertificate",
            ),
        ] {
            assert_eq!(format_routes(labels), expected, "{labels}");
        }
    }

    #[test]
    fn list_proxy_routes_without_a_certain_request_returns_none() {
        for labels in [
            "R.rule=Host(`a.test`);traefik.enable=false",
            "R.rule=Host(`a.test`);R.entrypoints=internal",
            "R.rule=HostRegexp(`.+`)",
            "R.rule=Host(`*.test`)",
            "R.rule=!Host(`a.test`)",
            "R.rule=(Host(`a.test`) || Host(`b.test`) || Host(`c.test`)) && Path(`/x`)",
            "caddy=(snippet);caddy.reverse_proxy=x",
            "caddy=*.test :80;caddy.reverse_proxy=x",
            "caddy=a.test;caddy.handle_path=/x/*",
        ] {
            assert_eq!(format_routes(labels), "", "{labels}");
        }
    }
}
