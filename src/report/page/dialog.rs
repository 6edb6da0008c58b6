//! The dialog that prompts for an action's parameters and the API token.

use maud::{Markup, html};

/// Each label's `data-for` names the action that shows it.
pub(super) fn render_dialog() -> Markup {
    html! {
        dialog aria-labelledby="asking" {
            form method="dialog" {
                h2 #asking {}
                p #effect data-for="repair" {}
                label data-for="suppress" { "Reason" input name="reason" required maxlength="4096"; }
                label data-for="suppress" {
                    "For"
                    select name="for" {
                        option value="1d" { "A day" }
                        option value="1h" { "An hour" }
                        option value="7d" { "A week" }
                        option value="" { "Until removed" }
                    }
                }
                label data-for="acknowledge" { "Comment (optional)" input name="comment" maxlength="4096"; }
                label data-for="maintain" { "For, such as 30m or 2h" input name="duration" value="1h" required; }
                label data-for="maintain" { "Start, in this browser's time zone (empty for now)" input name="start" type="datetime-local"; }
                label data-for="maintain" { "Reason (optional; the public page shows it)" input name="notice" maxlength="4096"; }
                label data-for="token" { span { "The " code { "api_token" } } input name="token" type="password" required pattern="[ -~]+" autocomplete="current-password"; }
                p .refusal role="alert" {}
                div .actions { button type="submit" { "Confirm" } button type="button" data-action="cancel" { "Cancel" } }
            }
        }
    }
}
