package egress

import (
	"context"
	"errors"
	"io"
	"net/http"
	"sync"
	"sync/atomic"
)

// decide calls [Options.Decide], and returns a done function that is never nil. The hook's error is replaced by
// a [*Denial], since the guest would read it.
func (g *Gateway) decide(ctx context.Context, to endpoint, asked Event) (done func(Event), _ error) {
	if g.opts.Decide != nil {
		var err error
		if done, err = g.opts.Decide(ctx, g.stamp(to, asked)); err != nil {
			return nil, deny(to, Refused)
		}
	}
	if done == nil {
		done = func(Event) {}
	}
	return done, nil
}

// An outboundRequest is a request that has been allowed to leave. It counts bytes and tokens until the response
// has ended, and then calls done.
type outboundRequest struct {
	gateway *Gateway
	to      endpoint
	event   Event
	done    func(Event)
	// call is nil unless the request is to a model.
	call           *modelCall
	sent, received atomic.Int64
}

// authorize is the last step before a request leaves: it reserves tokens for a model call, and calls [Options.Decide].
func (x *inspection) authorize(req *http.Request) (*outboundRequest, error) {
	g := x.session.gateway
	to := x.session.to
	p := &outboundRequest{gateway: g, to: to, event: x.event()}
	var err error
	if p.call, err = g.beginModelCall(req, to, x.rules.maxTokens); err != nil {
		return nil, err
	}
	if p.call != nil {
		p.event.Kind = ModelCall
		p.event.Model = x.loggable(p.call.model)
	}
	if p.done, err = g.decide(req.Context(), to, p.event); err != nil {
		p.call.abandon()
		return nil, err
	}
	if req.Body != nil && req.Body != http.NoBody {
		req.Body = readCloser{countingReader{req.Body, &p.sent}, req.Body}
	}
	return p, nil
}

// watchResponse arranges for end to be called when the response's body has been read or closed.
func (p *outboundRequest) watchResponse(response *http.Response, loggable func(string) string) {
	p.event.Status = response.StatusCode
	if response.StatusCode == http.StatusSwitchingProtocols { // the connection counts its bytes
		p.end(nil)
		return
	}
	body := response.Body
	var watched io.Reader = countingReader{body, &p.received}
	if p.call != nil {
		watched = p.call.watch(response, watched)
	}
	finish := sync.OnceFunc(func() {
		if p.call != nil && p.call.answer.model != "" {
			p.event.Model = loggable(p.call.answer.model)
		}
		p.end(nil)
	})
	response.Body = readCloser{endingReader{watched, finish}, closerFunc(func() error {
		defer finish()
		return body.Close()
	})}
}

// end charges a model call, and reports the outcome to the done function of [Options.Decide].
func (p *outboundRequest) end(failure error) {
	event := p.event
	event.Sent = p.sent.Load()
	event.Received = p.received.Load()
	if failure != nil {
		event.Error = failure.Error()
	}
	if p.call != nil {
		event.Tokens = p.call.settle(event.Status)
		p.gateway.emit(p.to, event)
	}
	p.done(p.gateway.stamp(p.to, event))
}

// A countingReader adds the number of bytes that it reads to count.
type countingReader struct {
	io.Reader
	count *atomic.Int64
}

func (r countingReader) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	r.count.Add(int64(n))
	return n, err
}

// An endingReader calls atEnd whenever a read returns io.EOF.
type endingReader struct {
	io.Reader
	atEnd func()
}

func (r endingReader) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	if errors.Is(err, io.EOF) {
		r.atEnd()
	}
	return n, err
}
