//! The faults and the harmless events. Each fault has its own target, so that none counts as flapping.

use super::stack::{Action, Action::*};

pub struct Fault {
    pub name: &'static str,
    pub injection: Action,
    pub repair: Action,
    /// A regular expression for the problem, which the title of the notification must state.
    pub title_pattern: &'static str,
    /// Whether it must be notified within `MAX_OUTAGE_DELAY`.
    pub is_dead_or_hung: bool,
    /// Whether its notification must wait for `stop_grace`.
    pub is_stop: bool,
}

impl Fault {
    const fn new(
        name: &'static str,
        title_pattern: &'static str,
        injection: Action,
        repair: Action,
    ) -> Self {
        Self { name, injection, repair, title_pattern, is_dead_or_hung: false, is_stop: false }
    }

    const fn with_stop_grace(self) -> Self {
        Self { is_stop: true, ..self }
    }

    const fn with_outage_deadline(self) -> Self {
        Self { is_dead_or_hung: true, ..self }
    }
}

pub const HARMLESS_EVENTS: [(&str, Action); 10] = [
    ("compose up with a new image", Shell("publish_image blog; docker compose up -d blog")),
    ("container restart", Shell("docker compose restart blog")),
    ("short stop", Shell("docker compose stop wiki; sleep 2; docker compose start wiki")),
    ("finished job", Shell("docker compose up -d job")),
    ("one-off container", Shell("docker compose run --rm job sh -c 'exit 1' || true")),
    ("nginx reload", Shell("docker compose kill -s HUP proxy")),
    ("database restart", Shell("docker compose restart postgres")),
    ("removable disk unplugged", Shell("while ! umount /media/usb; do sleep 1; done")),
    ("reload of stackproof", ReloadStackproof),
    ("restart of stackproof", RestartStackproof),
];

#[rustfmt::skip]
pub const FAULTS: [Fault; 23] = [
    Fault::new("Container stopped", "blog was stopped", Shell("docker compose stop blog"), Shell("docker compose start blog"))
        .with_stop_grace(),
    Fault::new("Proxy of 30 proofs stopped", "gateway was stopped", Shell("docker compose stop gateway"), Shell("docker compose start gateway"))
        .with_stop_grace(),
    Fault::new("Container paused", "wiki is paused", Shell("docker compose pause wiki"), Repair("wiki"))
        .with_stop_grace(),
    Fault::new("Container removed", "notes was removed", Shell("docker compose rm -sf notes"), Shell("docker compose up -d notes"))
        .with_stop_grace(),
    Fault::new("Container killed", "photos was killed", Shell("docker compose kill photos"), Repair("photos"))
        .with_outage_deadline(),
    Fault::new("Process crashed", "feeds exited unexpectedly, with status 137",
        Shell("docker update --restart no home-feeds-1; signal_container KILL feeds"),
        Shell("docker compose up -d --force-recreate feeds"))
        .with_outage_deadline(),
    Fault::new("Out of memory", "search ran out of memory",
        Shell("docker update --restart no home-search-1; docker compose exec -T search touch /leak"),
        Shell("docker compose up -d --force-recreate search"))
        .with_outage_deadline(),
    Fault::new("Postgres in a crash loop", "Restarts of postgres: The container has exited",
        Shell("echo 'no_such_setting = 1' >>database/postgresql.conf; signal_container KILL postgres"),
        Shell("sed -i /no_such_setting/d database/postgresql.conf; docker compose up -d --force-recreate postgres"))
        .with_outage_deadline(),
    Fault::new("Update to a broken image", "recipes could not be started",
        Shell("docker tag bare recipes; docker compose up -d recipes || true"),
        Shell("publish_image recipes; docker compose up -d recipes"))
        .with_outage_deadline(),
    Fault::new("Replacement never started", "books was replaced by a container that has not been started",
        Shell("publish_image books; docker compose up --no-start books"),
        Shell("docker compose up -d books")),
    Fault::new("nginx frozen", "shop: No response", Shell("signal_container STOP shop"), Shell("signal_container CONT shop"))
        .with_outage_deadline(),
    Fault::new("qBittorrent frozen", "qBittorrent.*: No response",
        Shell("signal_container STOP qbittorrent"), Repair("qbittorrent"))
        .with_outage_deadline(),
    Fault::new("Health check failing", "calendar: .* health check fails",
        Shell("docker compose exec -T calendar touch /unhealthy"), Shell("docker compose exec -T calendar rm /unhealthy")),
    Fault::new("Disk unmounted", "/archive.* mounted",
        Shell("while ! umount ../archive; do sleep 1; done"), Shell("mount ../archive.img ../archive")),
    Fault::new("Disk full", "/media-disk.* free",
        Shell("cat /dev/zero >../media-disk/filler || true"), Shell("rm ../media-disk/filler")),
    Fault::new("Disk read-only", "/backups.*(?i)read-only",
        Shell("mount -o remount,ro ../backups"), Shell("mount -o remount,rw ../backups")),
    Fault::new("Password changed", "qBittorrent login: .*reject",
        Shell("change_qbittorrent_password"), Shell("echo changed-password >../qbittorrent-password")),
    Fault::new("Certificate expired", "secure-site: .*expired",
        Shell("cp proxy/expired.pem proxy/site.pem; docker compose kill -s HUP proxy"),
        Shell("cp proxy/valid.pem proxy/site.pem; docker compose kill -s HUP proxy")),
    Fault::new("502 from the proxy", "proxied-app: .*502",
        Shell("sed -i s/app:80/app:81/ proxy/nginx.conf; docker compose kill -s HUP proxy"),
        Shell("sed -i s/app:81/app:80/ proxy/nginx.conf; docker compose kill -s HUP proxy"))
        .with_outage_deadline(),
    Fault::new("DNS server dead", "home-dns: .*(?i)refused", StopDns, StartDns).with_outage_deadline(),
    Fault::new("Job missed", "nightly-backup: .*(?i)heartbeat", Shell("touch ../job-disabled"), Shell("rm ../job-disabled")),
    Fault::new("Docker daemon down, then restarted", "Docker daemon: .*", StopDaemon, StartDaemon).with_outage_deadline(),
    Fault::new("Whole stack stopped", "Running services: The whole stack is stopped", Shell("docker compose stop"),
        // On a busy machine, starting every container takes longer than the scaled `stop_grace`.
        Shell("sed -i /^stop_grace:/d ../config.yml; docker compose up -d"))
        .with_stop_grace(),
];
