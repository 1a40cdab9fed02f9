package egress

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"path"
	"slices"
	"strings"
	"sync"
)

const (
	// maxModelRequest is as large as the APIs take. A gateway holds two such at most.
	maxModelRequest = 32 << 20
	maxModelName    = 256
	// bytesPerToken is for an estimate, where the API gives no count.
	bytesPerToken = 4
	// usualOutput is set aside for a call that does not bound its own.
	usualOutput = 16 << 10
)

// modelPaths end the paths of Anthropic's and OpenAI's calls, and of those who copy them.
var modelPaths = []string{"/v1/messages", "/v1/complete", "/completions", "/embeddings", "/v1/responses", "/openai/responses"}

func modelPathOf(req *http.Request) string {
	clean, _, _ := strings.Cut(strings.ToLower(req.URL.Path), ";")
	clean = path.Clean(strings.ReplaceAll(clean, `\`, "/"))
	if i := slices.IndexFunc(modelPaths, func(end string) bool { return strings.HasSuffix(clean, end) }); i >= 0 && strings.EqualFold(req.Method, http.MethodPost) {
		return modelPaths[i]
	}
	return ""
}

// Tokens are what a model call cost.
type Tokens struct {
	// Input includes Cached.
	Input  int64 `json:"input,omitzero"`
	Cached int64 `json:"cached,omitzero"`
	Output int64 `json:"output,omitzero"`
	// Estimated says that the API gave no count, so one was made from the length of the text.
	Estimated bool `json:"estimated,omitzero"`
}

// A modelCall is one request to a model, from before it is decided until its cost is known.
type modelCall struct {
	model string
	// size is the request's, and mostOutput what it bounds the answer to.
	size, mostOutput int64
	// addsUsage says that the gateway asked for a count which the guest did not.
	addsUsage bool
	answer    usageScanner
	// isWhole says that the answer has been read to its end.
	isWhole bool

	budget   *tokenBudget
	reserved int64
	// dropRequest gives back the memory that the request's body took.
	dropRequest func()
}

// beginModelCall returns nil for any other request. It reads the body, since that names the model.
func (g *Gateway) beginModelCall(req *http.Request, to endpoint, maxTokens int64) (*modelCall, error) {
	kind := modelPathOf(req)
	if kind == "" || req.Body == nil || req.Body == http.NoBody {
		return nil, nil
	}
	c := &modelCall{budget: &g.tokens}
	body, err := c.hold(req, g)
	if err != nil {
		return nil, err
	}
	members, isReadable := membersOf(body)
	if isReadable = isReadable && c.size <= maxModelRequest && c.read(members); !isReadable && maxTokens > 0 {
		c.abandon()
		return nil, deny(to, UnreadableModelCall)
	}
	if maxTokens > 0 && kind == "/completions" {
		if changed := askForUsage(members); changed != nil {
			body, req.ContentLength, c.addsUsage = changed, int64(len(changed)), true
			req.TransferEncoding = nil
		}
	}
	req.Body = readCloser{&heldBody{body, req.Body, c.dropRequest}, req.Body}
	req.Header.Set("Accept-Encoding", "identity")
	wanted := c.size/bytesPerToken + cmp.Or(c.mostOutput, usualOutput)
	if !c.budget.reserve(req.Context(), wanted, func() int64 { return g.current.Load().maxTokens }) {
		c.abandon()
		return nil, cmp.Or[error](req.Context().Err(), deny(to, TooManyTokens))
	}
	c.reserved = wanted
	return c, nil
}

// hold reads the body, or one byte more than the limit.
func (c *modelCall) hold(req *http.Request, g *Gateway) ([]byte, error) {
	room := int64(maxModelRequest + 1)
	if req.ContentLength > 0 {
		room = min(room, req.ContentLength)
	}
	if err := g.heldBytes.Acquire(req.Context(), room); err != nil {
		return nil, err
	}
	body, err := io.ReadAll(io.LimitReader(req.Body, room))
	c.size = max(int64(len(body)), req.ContentLength)
	g.heldBytes.Release(room - int64(len(body)))
	held := int64(len(body))
	if c.dropRequest = sync.OnceFunc(func() { g.heldBytes.Release(held) }); err != nil {
		c.dropRequest()
	}
	return body, err
}

// A heldBody lets go of its start once that has been sent.
type heldBody struct {
	start   []byte
	rest    io.Reader
	release func()
}

func (b *heldBody) Read(p []byte) (int, error) {
	if b.start == nil {
		return b.rest.Read(p)
	}
	n := copy(p, b.start)
	if b.start = b.start[n:]; len(b.start) == 0 {
		b.start = nil
		b.release()
	}
	return n, nil
}

type member struct {
	name  string
	value json.RawMessage
}

type members []member

const maxMembers = 256

// membersOf refuses an object that two servers could read in two ways.
func membersOf(text []byte) (all members, ok bool) {
	decoder := json.NewDecoder(bytes.NewReader(text))
	if open, _ := decoder.Token(); open != json.Delim('{') {
		return nil, false
	}
	for decoder.More() {
		token, _ := decoder.Token()
		name, isName := token.(string)
		m := member{name: name}
		if !isName || len(all) == maxMembers || decoder.Decode(&m.value) != nil ||
			slices.ContainsFunc(all, func(other member) bool { return strings.EqualFold(other.name, name) }) {
			return nil, false
		}
		all = append(all, m)
	}
	end, _ := decoder.Token()
	_, err := decoder.Token()
	return all, end == json.Delim('}') && errors.Is(err, io.EOF)
}

// get leaves value as it is if there is no such member, or it is null.
func (all members) get(name string, value any) (ok bool) {
	i := slices.IndexFunc(all, func(m member) bool { return strings.EqualFold(m.name, name) })
	return i < 0 || all[i].name == name && json.Unmarshal(all[i].value, value) == nil
}

func (all members) with(name string, value []byte) []byte {
	text := []byte("{")
	for _, m := range all {
		if m.name != name {
			quoted, _ := json.Marshal(m.name) // a string always can be
			text = append(append(append(append(text, quoted...), ':'), m.value...), ',')
		}
	}
	return append(append(append(text, `"`+name+`":`...), value...), '}')
}

// read reports whether the call's cost will show in its response.
func (c *modelCall) read(request members) bool {
	var streams, inBackground bool
	var options map[string]json.RawMessage
	choices := int64(1)
	ok := request.get("model", &c.model)
	for _, name := range []string{"max_tokens", "max_completion_tokens", "max_output_tokens", "max_tokens_to_sample"} {
		var most int64
		ok = request.get(name, &most) && ok
		c.mostOutput = max(c.mostOutput, min(most, maxCount))
	}
	ok = ok && request.get("n", &choices) && request.get("stream", &streams) && request.get("stream_options", &options) && request.get("background", &inBackground)
	c.model, c.mostOutput = c.model[:min(len(c.model), maxModelName)], c.mostOutput*min(max(choices, 1), 1024)
	return ok && !inBackground
}

// askForUsage returns nil if the request is fine as it is. OpenAI counts a stream only when asked.
func askForUsage(request members) []byte {
	var streams, hasAsked bool
	var text json.RawMessage
	request.get("stream", &streams)
	request.get("stream_options", &text)
	options, _ := membersOf(text) // others are replaced
	if options.get("include_usage", &hasAsked); !streams || hasAsked {
		return nil
	}
	return request.with("stream_options", options.with("include_usage", []byte("true")))
}

// watch reads the cost out of a response as it passes.
func (c *modelCall) watch(response *http.Response, body io.Reader) io.Reader {
	body = endingReader{io.TeeReader(body, &c.answer), func() { c.isWhole = true }}
	if !c.addsUsage {
		return body
	}
	response.Header.Del("Content-Length")
	response.ContentLength = -1
	return &usageRemover{lines: bufio.NewReader(body)}
}

// A usageRemover drops the event that the gateway asked for, since a client may expect each to have a choice.
type usageRemover struct {
	lines *bufio.Reader
	rest  []byte
	err   error
}

func (r *usageRemover) Read(p []byte) (int, error) {
	for len(r.rest) == 0 && r.err == nil {
		if r.rest, r.err = r.lines.ReadSlice('\n'); errors.Is(r.err, bufio.ErrBufferFull) {
			r.err = nil
		}
		var event struct {
			Choices []struct{}
			Usage   *struct{}
		}
		if data, ok := bytes.CutPrefix(r.rest, []byte("data:")); ok && json.Unmarshal(data, &event) == nil && event.Usage != nil && len(event.Choices) == 0 {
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

// settle charges the call. If it was cut short, the budget pays all that it could
// have cost, or a guest could spend without limit by hanging up.
func (c *modelCall) settle(status int, sent int64) Tokens {
	cost, least := c.answer.tokens, int64(0)
	if mayBeBilled := status/100 == 2 || status == 0 && sent >= c.size; mayBeBilled && !c.answer.hasTotal {
		cost.Input, cost.Estimated = cmp.Or(cost.Input, c.size/bytesPerToken+1), true
		if cost.Output = max(cost.Output, (c.answer.textBytes+bytesPerToken-1)/bytesPerToken); !c.isWhole {
			least = c.reserved
		}
	}
	c.dropRequest()
	c.budget.settle(c.reserved, max(least, cost.Input+cost.Output))
	return cost
}

// abandon is for a call that is not sent. It may be nil.
func (c *modelCall) abandon() {
	if c != nil {
		c.settle(http.StatusForbidden, 0)
	}
}
