package egress

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"net/url"
	"strings"
)

// firstAzureStreamOptions is the first api-version of Azure OpenAI that has stream_options. The versions that are not
// dates, such as "v1", sort after it.
const firstAzureStreamOptions = "2024-09-01"

// needsAsking reports whether a stream has a count only if stream_options asks for one. Other servers count unasked,
// and some of them, such as Mistral's, refuse a request that has the member.
func (c *modelCall) needsAsking(u *url.URL, request members) bool {
	switch {
	case c.host == "api.openai.com", strings.HasSuffix(c.host, ".api.openai.com"):
		return true
	case c.budget.silentModels.has(c.hostAndModel()):
		return true
	case strings.HasSuffix(c.host, ".openai.azure.com"):
		var sources json.RawMessage // Azure refuses stream_options beside data_sources
		request.get("data_sources", &sources)
		version := u.Query().Get("api-version")
		return sources == nil && (version == "" || version >= firstAzureStreamOptions)
	}
	return false
}

func (c *modelCall) hostAndModel() string { return c.host + " " + c.model }

// askForUsage returns the request changed to ask for a token count, or nil if no change is needed.
func askForUsage(request members) []byte {
	var streams, hasAsked bool
	var text json.RawMessage
	request.get("stream", &streams)
	request.get("stream_options", &text)
	options, _ := membersOf(text) // unreadable options are replaced
	options.get("include_usage", &hasAsked)
	if !streams || hasAsked {
		return nil
	}
	return request.with("stream_options", options.with("include_usage", []byte("true")))
}

// A usageRemover drops the usage event that the gateway asked for, since a client may expect every event to
// have a choice.
type usageRemover struct {
	lines *bufio.Reader
	rest  []byte
	err   error
}

func (r *usageRemover) Read(p []byte) (int, error) {
	for len(r.rest) == 0 && r.err == nil {
		r.rest, r.err = r.lines.ReadSlice('\n')
		if errors.Is(r.err, bufio.ErrBufferFull) {
			r.err = nil
		}
		if isUsageEvent(r.rest) {
			r.rest = nil
		}
	}
	if len(r.rest) == 0 {
		return 0, r.err
	}
	n := copy(p, r.rest)
	r.rest = r.rest[n:]
	return n, nil
}

// isUsageEvent reports whether a line of an event stream has a token count and no choices.
func isUsageEvent(line []byte) bool {
	data, ok := bytes.CutPrefix(line, []byte("data:"))
	if !ok {
		return false
	}
	var event struct {
		Choices []struct{}
		Usage   *struct{}
	}
	return json.Unmarshal(data, &event) == nil && event.Usage != nil && len(event.Choices) == 0
}
