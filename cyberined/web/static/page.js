// The script's entry. Each module listens for its own events.

import "./comments.js";
import "./conversation.js";
import "./keys.js";
import "./loading.js";
import "./start.js";
import "./versions.js";
import { followCommands } from "./commands.js";
import { navigate } from "./navigation.js";

addEventListener("hashchange", navigate);
await navigate();
followCommands();
