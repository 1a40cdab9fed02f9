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
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
)

const (
	// maxModelRequest is as large as the APIs take.
	maxModelRequest = 32 << 20
	maxHeldBytes    = 2 * (maxModelRequest + 1)
	maxModelName    = 256
	// bytesPerToken is for an estimate, where the API gives no count.
	bytesPerToken = 4
	// usualOutput is set aside for a call that does not bound its own.
	usualOutput = 16 << 10
	// At least a share of the budget is set aside for each call, up to a long context's worth.
	leastCallsAtOnce, longContext = 4, 256 << 10
)

// modelPaths end the paths of Anthropic's and OpenAI's calls, and of those who copy them.
var modelPaths = []string{"/v1/messages", "/v1/complete", "/completions", "/embeddings", "/v1/responses", "/openai/responses"}

var pathParameters = regexp.MustCompile(`;[^/]*`)

// modelPathOf tries each way in which a server might read the path.
func modelPathOf(req *http.Request) string {
	if !strings.EqualFold(req.Method, http.MethodPost) {
		return ""
	}
	whole := strings.ReplaceAll(strings.ToLower(req.URL.Path), `\`, "/")
	cut, _, _ := strings.Cut(whole, ";")
	for _, reading := range []string{whole, cut, pathParameters.ReplaceAllString(whole, "")} {
		for _, end := range modelPaths {
			if strings.HasSuffix(path.Clean(reading), end) {
				return end
			}
		}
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
	wasSent atomic.Bool

	budget *tokenBudget
	// likelyMost is what the request says that it can cost, and reserved what the budget set aside.
	likelyMost, reserved int64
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
	body, err := c.hold(req, g, to)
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
	req.Body = readCloser{&heldBody{body, req.Body, func() {
		c.wasSent.Store(true)
		c.dropRequest()
	}}, req.Body}
	req.Header.Set("Accept-Encoding", "identity")
	c.likelyMost = c.size/bytesPerToken + cmp.Or(c.mostOutput, usualOutput)
	// A short request can name a long input, such as a file or an earlier answer.
	wanted := max(c.likelyMost, min(maxTokens/leastCallsAtOnce, longContext))
	if !c.budget.reserve(req.Context(), wanted, func() int64 { return g.current.Load().maxTokens }) {
		c.abandon()
		return nil, cmp.Or[error](req.Context().Err(), deny(to, TooManyTokens))
	}
	c.reserved = wanted
	return c, nil
}

// hold reads the body, up to just past the limit. It never waits for room, since
// over HTTP/2 a body that is left unread can hold up those that are being read.
func (c *modelCall) hold(req *http.Request, g *Gateway, to endpoint) (body []byte, err error) {
	var held int64
	c.dropRequest = sync.OnceFunc(func() { g.heldBytes.Add(-held) })
	for wanted := min(max(req.ContentLength+1, bufferSize), maxModelRequest+1); err == nil && len(body) <= maxModelRequest; {
		if len(body) == cap(body) {
			total := g.heldBytes.Add(wanted - held)
			if held = wanted; total > maxHeldBytes {
				err = deny(to, TooManyModelCalls)
				break
			}
			body, wanted = append(make([]byte, 0, wanted), body...), min(2*wanted, maxModelRequest+1)
		}
		var n int
		n, err = req.Body.Read(body[len(body):cap(body)])
		body = body[:len(body)+n]
	}
	if c.size = max(int64(len(body)), req.ContentLength); err != nil && !errors.Is(err, io.EOF) {
		c.dropRequest()
		return nil, err
	}
	return body, nil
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

// settle charges the call. If it was cut short, the budget pays all that it was likely
// to cost, or a guest could spend without limit by hanging up.
func (c *modelCall) settle(status int) Tokens {
	cost, least := c.answer.tokens, int64(0)
	if mayBeBilled := status/100 == 2 || status == 0 && c.wasSent.Load(); mayBeBilled && !c.answer.hasTotal {
		cost.Input, cost.Estimated = cmp.Or(cost.Input, c.size/bytesPerToken+1), true
		if cost.Output = max(cost.Output, (c.answer.textBytes+bytesPerToken-1)/bytesPerToken); !c.isWhole {
			least = c.likelyMost
		}
	}
	c.dropRequest()
	c.budget.settle(c.reserved, max(least, cost.Input+cost.Output))
	return cost
}

// abandon is for a call that is not sent. It may be nil.
func (c *modelCall) abandon() {
	if c != nil {
		c.settle(http.StatusForbidden)
	}
}
