package egress

import (
	"bufio"
	"cmp"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
)

const (
	maxModelName = 256
	// bytesPerToken is for an estimate, where the API gives no count.
	bytesPerToken = 4
	// defaultOutput is the number of output tokens reserved for a call that sets no limit of its own.
	defaultOutput = 16 << 10
	// Each call reserves at least 1/minConcurrentCalls of the budget, or longContext tokens if that is less.
	minConcurrentCalls = 4
	longContext        = 256 << 10
)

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
	api         *modelAPI
	host, model string
	// size is the length of the request's body. maxOutput is the most output that the request appears to allow.
	size, maxOutput int64
	// namesInput says that the input may be far longer than the request.
	namesInput bool
	// addsUsage says that the gateway asked for a token count which the guest did not ask for. couldAddUsage says that
	// neither asked, because the server is not known to need it.
	addsUsage, couldAddUsage bool

	answer usageScanner
	// isWhole says that the answer has been read to its end.
	isWhole bool
	wasSent atomic.Bool

	budget *tokenBudget
	// isLimited says that the policy had a budget when the call began.
	isLimited bool
	// reserved is what the budget set aside.
	reserved int64
	// dropRequest gives back the memory that the request's body took.
	dropRequest func()
}

// beginModelCall reserves tokens for a model call, and returns nil for any other request. It reads the body,
// which names the model, and replaces req.Body with a reader that replays it. Under a budget it refuses a request
// that could spend tokens uncounted.
func (g *Gateway) beginModelCall(req *http.Request, to endpoint, maxTokens int64) (*modelCall, error) {
	isModelHost := g.tokens.isModelHost(to.host)
	api, isAccountable := classify(req, to.host, isModelHost)
	hasBody := req.Body != nil && req.Body != http.NoBody
	// A host that could not be remembered as a model host must not become one.
	canLearn := isModelHost || !g.tokens.modelHosts.isFull()
	if api != nil && (!hasBody || !canLearn) {
		isAccountable = false
	}
	if maxTokens > 0 && !isAccountable {
		return nil, deny(to, UnreadableModelCall)
	}
	if api == nil || !hasBody {
		return nil, nil
	}
	c := &modelCall{api: api, host: to.host, budget: &g.tokens, isLimited: maxTokens > 0}
	body, err := c.hold(req, g, to)
	if err != nil {
		return nil, err
	}
	if !c.prepare(req, body) {
		c.abandon()
		return nil, deny(to, UnreadableModelCall)
	}
	// A short request can name a long input, such as a file or an earlier answer.
	wanted := max(c.size/bytesPerToken+c.maxOutput, min(maxTokens/minConcurrentCalls, longContext))
	if !c.budget.reserve(req.Context(), wanted, func() int64 { return g.current.Load().maxTokens }) {
		c.abandon()
		return nil, cmp.Or[error](req.Context().Err(), deny(to, TooManyTokens))
	}
	c.reserved = wanted
	return c, nil
}

// prepare reads the held body, and readies req to be sent with it. It returns false if the call is under a budget and
// its cost would not show in the response.
func (c *modelCall) prepare(req *http.Request, body []byte) bool {
	request, isObject := membersOf(body)
	showsCost := c.read(request, modelPathOf(req.URL))
	isCountable := isObject && showsCost && c.size <= maxModelRequest
	if c.isLimited && !isCountable {
		return false
	}
	c.namesInput = c.isLimited && namesInput(body)
	if c.isLimited && c.api.mayOmitUsage {
		changed := askForUsage(request)
		c.addsUsage = changed != nil && c.needsAsking(req.URL, request)
		c.couldAddUsage = changed != nil && !c.addsUsage
		if c.addsUsage {
			body = changed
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
	return true
}

// watch reads the cost out of a response as it passes.
func (c *modelCall) watch(response *http.Response, body io.Reader) io.Reader {
	c.answer.takeHeader(response.Header)
	var scanner io.Writer = &c.answer
	if strings.HasPrefix(response.Header.Get("Content-Type"), eventStreamType) {
		scanner = &eventStream{scanner: &c.answer}
	}
	body = endingReader{io.TeeReader(body, scanner), func() { c.isWhole = true }}
	if !c.addsUsage {
		return body
	}
	response.Header.Del("Content-Length")
	response.ContentLength = -1
	return &usageRemover{lines: bufio.NewReader(body)}
}

// settle charges the call to the budget, and returns its cost. status is 0 if there was no response.
func (c *modelCall) settle(status int) Tokens {
	cost := c.answer.tokens()
	stage := c.answer.stage
	isWhole := c.isWhole || c.answer.hasEnded
	isCounted := stage == finalCount || stage == runningCount && isWhole
	mayBeBilled := status/100 == 2 || status == 0 && c.wasSent.Load()
	var least int64
	if mayBeBilled && !isCounted {
		cost.Estimated = true
		cost.Input = cmp.Or(cost.Input, c.size/bytesPerToken+1)
		cost.Output = max(cost.Output, (c.answer.textBytes+bytesPerToken-1)/bytesPerToken)
		if !isWhole || c.isLimited && stage == noCount && !c.isExcused() {
			least = c.likelyCost()
		}
	}
	c.learn()
	c.dropRequest()
	c.budget.settle(c.reserved, max(least, cost.Input+cost.Output))
	return cost
}

// likelyCost is the most tokens that the call appears able to cost. It is charged for a call that has no count, or a
// guest could spend without limit by hanging up, or on reasoning that the answer does not show.
func (c *modelCall) likelyCost() int64 {
	input := c.answer.tokens().Input
	cost := max(input, c.size/bytesPerToken) + c.maxOutput
	if input == 0 && c.namesInput {
		return max(cost, c.reserved)
	}
	return cost
}

// isExcused reports whether this is the gateway's first stream to have no count for want of asking. That one is
// charged its estimate, so that finding out what a server needs does not use up a small budget.
func (c *modelCall) isExcused() bool { return c.couldAddUsage && !c.budget.hasExcused.Swap(true) }

// learn remembers what the answer has shown about its server.
func (c *modelCall) learn() {
	switch {
	case c.answer.stage != noCount:
		c.budget.modelHosts.add(c.host)
	case c.couldAddUsage && c.answer.hasEnded:
		c.budget.modelHosts.add(c.host)
		c.budget.silentModels.add(c.hostAndModel())
	}
}

// abandon releases the memory and tokens of a call that will not be sent. c may be nil.
func (c *modelCall) abandon() {
	if c != nil {
		c.settle(http.StatusForbidden)
	}
}
