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
	// maxModelRequest is the largest body that the APIs accept.
	maxModelRequest = 32 << 20
	maxHeldBytes    = 2 * (maxModelRequest + 1)
	maxModelName    = 256
	// bytesPerToken is for an estimate, where the API gives no count.
	bytesPerToken = 4
	// defaultOutput is the number of output tokens reserved for a call that sets no limit of its own.
	defaultOutput = 16 << 10
	// Each call reserves at least 1/minConcurrentCalls of the budget, or longContext tokens if that is less.
	minConcurrentCalls = 4
	longContext        = 256 << 10
)

// modelPaths lists how the paths of model calls end, in Anthropic's and OpenAI's APIs and in compatible APIs.
var modelPaths = []string{
	"/v1/messages", "/v1/complete", "/completions", "/embeddings", "/v1/responses", "/openai/responses",
}

var pathParameters = regexp.MustCompile(`;[^/]*`)

// modelPathOf returns the entry of modelPaths that req is a call to, or "". It tries each way in which a server
// might read the path.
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
	// size is the length of the request's body. maxOutput is the request's own limit on output tokens, or 0.
	size, maxOutput int64
	// addsUsage says that the gateway asked for a token count which the guest did not ask for.
	addsUsage bool
	answer    usageScanner
	// isWhole says that the answer has been read to its end.
	isWhole bool
	wasSent atomic.Bool

	budget *tokenBudget
	// likelyCost is the most tokens that the request appears able to cost. reserved is what the budget set aside.
	likelyCost, reserved int64
	// dropRequest gives back the memory that the request's body took.
	dropRequest func()
}

// beginModelCall reserves tokens for a model call, and returns nil for any other request. It reads the body,
// which names the model, and replaces req.Body with a reader that replays it.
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
	isReadable = isReadable && c.size <= maxModelRequest && c.read(members)
	if !isReadable && maxTokens > 0 {
		c.abandon()
		return nil, deny(to, UnreadableModelCall)
	}
	if maxTokens > 0 && kind == "/completions" {
		if changed := askForUsage(members); changed != nil {
			body = changed
			c.addsUsage = true
			req.ContentLength = int64(len(changed))
			req.TransferEncoding = nil
		}
	}
	release := func() {
		c.wasSent.Store(true)
		c.dropRequest()
	}
	req.Body = readCloser{&heldBody{start: body, rest: req.Body, release: release}, req.Body}
	req.Header.Set("Accept-Encoding", "identity")
	c.likelyCost = c.size/bytesPerToken + cmp.Or(c.maxOutput, defaultOutput)
	// A short request can name a long input, such as a file or an earlier answer.
	wanted := max(c.likelyCost, min(maxTokens/minConcurrentCalls, longContext))
	if !c.budget.reserve(req.Context(), wanted, func() int64 { return g.current.Load().maxTokens }) {
		c.abandon()
		if err := req.Context().Err(); err != nil {
			return nil, err
		}
		return nil, deny(to, TooManyTokens)
	}
	c.reserved = wanted
	return c, nil
}

// hold reads the body into memory, up to one byte past maxModelRequest. It refuses rather than waits when the
// gateway holds too much, since over HTTP/2 an unread body can stall the bodies that are being read.
func (c *modelCall) hold(req *http.Request, g *Gateway, to endpoint) (body []byte, err error) {
	var held int64
	c.dropRequest = sync.OnceFunc(func() { g.heldBytes.Add(-held) })
	wanted := min(max(req.ContentLength+1, bufferSize), maxModelRequest+1)
	for err == nil && len(body) <= maxModelRequest {
		if len(body) == cap(body) {
			total := g.heldBytes.Add(wanted - held)
			held = wanted
			if total > maxHeldBytes {
				err = deny(to, TooManyModelCalls)
				break
			}
			body = append(make([]byte, 0, wanted), body...)
			wanted = min(2*wanted, maxModelRequest+1)
		}
		var n int
		n, err = req.Body.Read(body[len(body):cap(body)])
		body = body[:len(body)+n]
	}
	c.size = max(int64(len(body)), req.ContentLength)
	if err != nil && !errors.Is(err, io.EOF) {
		c.dropRequest()
		return nil, err
	}
	return body, nil
}

// A heldBody reads start and then rest. It frees start and calls release as soon as start has been read.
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
	b.start = b.start[n:]
	if len(b.start) == 0 {
		b.start = nil
		b.release()
	}
	return n, nil
}

// read takes the model and the limit on output from a request. It reports whether the call's cost will show in
// the response.
func (c *modelCall) read(request members) bool {
	var streams, inBackground bool
	var options map[string]json.RawMessage
	choices := int64(1)
	ok := request.get("model", &c.model)
	for _, name := range []string{"max_tokens", "max_completion_tokens", "max_output_tokens", "max_tokens_to_sample"} {
		var most int64
		ok = request.get(name, &most) && ok
		c.maxOutput = max(c.maxOutput, min(most, maxCount))
	}
	ok = ok && request.get("n", &choices) && request.get("stream", &streams) &&
		request.get("stream_options", &options) && request.get("background", &inBackground)
	c.model = c.model[:min(len(c.model), maxModelName)]
	c.maxOutput *= min(max(choices, 1), 1024)
	return ok && !inBackground
}

// askForUsage returns the request changed to ask for a token count, or nil if no change is needed. OpenAI
// counts a stream only when asked.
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

// settle charges the call to the budget, and returns its cost. status is 0 if there was no response. A call
// that was cut short is charged its likelyCost, or a guest could spend without limit by hanging up.
func (c *modelCall) settle(status int) Tokens {
	cost := c.answer.tokens()
	var least int64
	mayBeBilled := status/100 == 2 || status == 0 && c.wasSent.Load()
	if mayBeBilled && c.answer.stage < runningCount {
		cost.Estimated = true
		cost.Input = cmp.Or(cost.Input, c.size/bytesPerToken+1)
		cost.Output = max(cost.Output, (c.answer.textBytes+bytesPerToken-1)/bytesPerToken)
		if !c.isWhole {
			least = c.likelyCost
		}
	}
	c.dropRequest()
	c.budget.settle(c.reserved, max(least, cost.Input+cost.Output))
	return cost
}

// abandon releases the memory and tokens of a call that will not be sent. c may be nil.
func (c *modelCall) abandon() {
	if c != nil {
		c.settle(http.StatusForbidden)
	}
}
