package egress

import (
	"context"
	"errors"
	"io"
	"net/http"
	"sync"
	"sync/atomic"
)

// decide asks [Options.Decide]. Its error is not passed on, since the guest would read it.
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

// A passage is a request that has been let through, until its response has ended.
type passage struct {
	gateway *Gateway
	to      endpoint
	event   Event
	done    func(Event)
	// call is nil unless the request is to a model.
	call           *modelCall
	sent, received atomic.Int64
}

// pass is the last step before a request leaves.
func (x *inspection) pass(req *http.Request) (*passage, error) {
	g, to := x.session.gateway, x.session.to
	p := &passage{gateway: g, to: to, event: x.event()}
	var err error
	if p.call, err = g.beginModelCall(req, to, x.rules.maxTokens); err != nil {
		return nil, err
	}
	if p.call != nil {
		p.event.Kind, p.event.Model = ModelCall, x.loggable(p.call.model)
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

// follow ends the passage with its response.
func (p *passage) follow(response *http.Response, loggable func(string) string) {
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

func (p *passage) end(failure error) {
	event := p.event
	if event.Sent, event.Received = p.sent.Load(), p.received.Load(); failure != nil {
		event.Error = failure.Error()
	}
	if p.call != nil {
		event.Tokens = p.call.settle(event.Status)
		p.gateway.emit(p.to, event)
	}
	p.done(p.gateway.stamp(p.to, event))
}

type countingReader struct {
	io.Reader
	count *atomic.Int64
}

func (r countingReader) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	r.count.Add(int64(n))
	return n, err
}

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
