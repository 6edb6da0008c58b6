//! The repairs that call a media service, on fakes.

use std::thread;

use serde_json::json;

use super::*;
use crate::support::fakes::*;

/// Runs `repair`, and `on_request` once `service` has received a request with `method`, which is returned.
fn observe_request(
    service: &FakeService,
    method: &str,
    on_request: impl FnOnce(),
    repair: impl FnOnce() + Send,
) -> RecordedRequest {
    thread::scope(|scope| {
        scope.spawn(repair);
        let find_request = || {
            service
                .get_exchanges()
                .into_iter()
                .map(|(request, _)| request)
                .find(|request| request.method == method)
        };
        let request = wait_for_value(method, find_request);
        on_request();
        request
    })
}

#[test]
fn series_without_seasons_is_refreshed() {
    let id = "0".repeat(32);
    for (kind, server, method, path) in [
        ("jellyfin", start_fake_jellyfin("10.11.5"), "POST", format!("/Items/{id}/Refresh")),
        ("emby", start_fake_emby(), "POST", format!("/emby/Items/{id}/Refresh")),
        ("plex", start_fake_plex(), "PUT", "/library/metadata/0/refresh".into()),
    ] {
        let env = env_with_services(&[(kind, &server, "")]);
        server
            .set_state("series", json!([["Lost", 8, 0]]))
            .set_state("at", json!({path: [200, ""]}));
        let add_season = || _ = server.set_state("series", json!([["Lost", 8, 1]]));
        observe_request(&server, method, add_season, || {
            _ = assert_repairs(&env, "--check services.seasons --yes", &["refresh_series fixed"])
        });
    }
}

#[test]
fn stalled_download_is_removed_only_after_prompt_and_finished_one_never() {
    let sonarr = start_fake_manager("Sonarr");
    let env = env_with_services(&[("sonarr", &sonarr, "")]);
    let stalled = build_queue_entry(
        "Dead",
        json!({"id": 7, "status": "warning", "sizeleft": 2000.0, "timeleft": "00:00:00"}),
    );
    let seeding =
        build_queue_entry("Seeding", json!({"id": 8, "status": "completed", "sizeleft": 0.0}));
    sonarr
        .set_state("queue", json!([stalled, seeding]))
        .set_state("at", json!({"/api/v3/queue/7": [200, ""]}));
    assert_message(
        &assert_repairs(&env, "--check queue --yes", &["remove_downloads declined"])[0],
        "confirmed on a terminal",
    );
    assert_eq!(sonarr.count_requests("/queue/7"), 0);

    let remove_row = || _ = sonarr.set_state("queue", json!([seeding]));
    let request = observe_request(&sonarr, "DELETE", remove_row, || {
        let output = env.run_on_terminal("repair --check queue --yes", "y\n");
        assert!(
            output.stdout.contains("in Sonarr: Dead") && output.exit_code == 0,
            "{}",
            output.stdout
        );
    });
    assert_eq!(
        (&*request.path, &*request.query["blocklist"], &*request.query["removefromclient"]),
        ("/api/v3/queue/7", "true", "true")
    );
    assert_eq!(sonarr.count_requests("/queue/8"), 0);
}
