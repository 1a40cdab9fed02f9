package egress

import (
	"bytes"
	"cmp"
	"encoding/json"
	"slices"
	"strings"
)

const maxChoices = 1024

// read takes the model and the limit on output from a request. It reports whether the call's cost will show in
// the response, which it does not for a call that the server finishes later.
func (c *modelCall) read(request members, p modelPath) bool {
	var streams, inBackground, isDeferred bool
	var options map[string]json.RawMessage
	modelOK := request.get("model", &c.model)
	c.model = cmp.Or(p.model(), c.model)
	c.model = strings.Clone(c.model[:min(len(c.model), maxModelName)]) // or it would keep a long name in memory
	limit, limitOK := largest(request, c.api.limits)
	choices, choicesOK := largest(request, c.api.choices)
	if !c.api.hasNoOutput {
		c.maxOutput = cmp.Or(limit, defaultOutput) * min(max(choices, 1), maxChoices) * countPrompts(request)
	}
	isReadable := modelOK && limitOK && choicesOK &&
		request.get("stream", &streams) && request.get("stream_options", &options) &&
		request.get("background", &inBackground) && request.get("deferred", &isDeferred)
	return isReadable && !inBackground && !isDeferred
}

// countPrompts returns the number of prompts, at most maxChoices. OpenAI's older API answers each of a list.
func countPrompts(request members) int64 {
	var prompt json.RawMessage
	request.get("prompt", &prompt)
	rest, isList := bytes.CutPrefix(prompt, []byte("["))
	var n int64
	for isList && len(rest) > 0 && n < maxChoices {
		var value []byte
		value, rest = cutValue(rest)
		// A list of numbers is the tokens of one prompt.
		if bytes.ContainsAny(value, `"[`) {
			n++
		}
	}
	return max(n, 1)
}

// largest returns the largest of the numbers at paths, at most maxCount, or 0. It fails if any is not an integer.
func largest(request members, paths []string) (most int64, ok bool) {
	for _, path := range paths {
		var n int64
		if !request.getNested(path, &n) {
			return 0, false
		}
		most = max(most, min(n, maxCount))
	}
	return most, true
}

// inputReferences holds the names by which a request brings in input that it does not contain: earlier answers,
// caches, files, and the results of the server's own tools.
var inputReferences = []string{
	`"previous_response_id"`, `"previous_interaction_id"`, `"conversation"`, `"item_reference"`,
	`"cachedContent"`, `"cached_content"`, `"file_id"`, `"file_url"`, `"fileUri"`, `"file_uri"`, `"s3Location"`,
	`"url"`, `"uri"`, `"document_url"`, `"data_sources"`, `"mcp"`, `"mcp_servers"`, `"file_search"`, `"fileSearch"`,
	`"web_search`, `"web_fetch`, `"googleSearch"`, `"google_search"`, `"urlContext"`, `"url_context"`,
	// An escaped letter could hide any of those names.
	`\u004`, `\u005`, `\u006`, `\u007`,
}

func namesInput(body []byte) bool {
	return slices.ContainsFunc(inputReferences, func(name string) bool { return bytes.Contains(body, []byte(name)) })
}
