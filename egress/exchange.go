package egress

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/http"
	"strings"

	"github.com/sandbox/sandbox/internal/text/printable"
	"github.com/sandbox/sandbox/internal/text/redact"
)

// exchange checks one request, sends it with its secrets, and returns a response without them.
func (s *session) exchange(req *http.Request) (*http.Response, error) {
	g := s.gateway
	policy := s.track(req)
	x := &inspection{session: s, rules: policy.ruleSet, req: req}
	x.gatherValues()
	response, err := x.run(policy.upstream)
	event := x.event()
	if blocked := x.blocked.Load(); blocked != nil && err != nil {
		err = blocked // the transport may have replaced the denial with an error of its own
	}
	if err != nil {
		if x.outboundRequest != nil {
			x.outboundRequest.end(err)
		}
		return nil, g.report(s.to, event, err) // even if the guest has left, since the request may have gone out
	}
	event.Status = response.StatusCode
	g.emit(s.to, event)
	x.outboundRequest.watchResponse(response, x.loggable)
	return response, nil
}

// event describes the request, without any secret's value.
func (x *inspection) event() Event {
	return Event{Kind: Request, Method: x.loggable(x.req.Method), Path: x.loggable(x.req.URL.Path), Secrets: x.injected}
}

// run checks the request, injects its secrets and sends it. If any secret was injected, the response is redacted.
func (x *inspection) run(upstream upstream) (_ *http.Response, err error) {
	to := x.session.to
	req := x.req
	switch {
	case !x.session.isAddressed(req):
		return nil, deny(to, NameMismatch)
	case req.Method == http.MethodConnect, req.URL.Opaque != "", !x.rules.permits(to, req):
		return nil, deny(to, RequestNotAllowed)
	}
	req = req.Clone(req.Context())
	req.Trailer = nil // trailers would pass unchecked
	// The Host header gets the normalized name, since a server could read another spelling as another name.
	if _, _, err := net.SplitHostPort(req.Host); err == nil {
		req.Host = to.String()
	} else {
		req.Host = to.host
	}
	// After any other upgrade, such as h2c, further requests would pass unseen.
	if !isWebSocket(req.Header) {
		req.Header.Del("Upgrade")
		req.Header.Del("Connection")
	}
	if err := x.inject(req); err != nil {
		return nil, err
	}
	if x.outboundRequest, err = x.authorize(req); err != nil {
		return nil, err
	}
	if len(x.injected) == 0 {
		return sendDuplex(upstream, to, req)
	}
	return x.sendWithSecrets(upstream, req)
}

// inject puts secrets in req, has its body watched, and finds out whether a broker is to sign it.
func (x *inspection) inject(req *http.Request) error {
	if err := x.fillURL(req); err != nil {
		return err
	}
	if err := x.fillHeaders(req); err != nil {
		return err
	}
	isFilled, err := x.fillTokenRequest(req)
	if err != nil {
		return err
	}
	if !isFilled {
		x.watchBody(req)
	}
	return x.claim(req)
}

// sendWithSecrets sends a request that carries a secret or is to be signed, and keeps those out of the response.
func (x *inspection) sendWithSecrets(upstream upstream, req *http.Request) (*http.Response, error) {
	to := x.session.to
	requestPlainResponse(req.Header)
	mayIssueToken := x.grantor.name != "" && x.mayIssueToken(req)
	if mayIssueToken {
		req.Header.Del("Range") // a part of a token would not be recognized
	}
	var widened *widenedRange
	if x.sign == nil || len(x.injectedForms) > 0 { // a signer's own forms are not known yet, so its ranges stay
		widened = widenRange(req.Header, int64(redact.New(x.injectedForms...).Tail()))
	}
	signed, err := x.signRequest(req)
	if err != nil {
		return nil, err
	}
	forms := redact.New(x.injectedForms...)
	// Without the context's values, the proxy cannot pass on 1xx responses unread.
	response, err := sendDuplex(upstream, to, req.WithContext(valuelessContext{req.Context()}))
	if _, denied := errors.AsType[*Denial](err); denied {
		return nil, placeDenial(err, to, x.injected...)
	}
	if err != nil {
		return nil, errors.New(printable.Line(forms.String(err.Error()))) // the error may quote the response
	}
	if signed.NeverEchoes && isFromStorage(response) {
		return response, nil
	}
	isClean := redactResponse(response, forms, widened)
	if isClean && response.StatusCode/100 == 2 && mayIssueToken {
		isClean, err = x.sealIssuedTokens(response)
	}
	if !isClean {
		response.Body.Close()
		return nil, cmp.Or[error](err, deny(to, UnreadableResponse, x.injected...))
	}
	return response, nil
}

// sendDuplex sends req so that closing the response also cancels the request's body. Otherwise Close would wait
// for the guest to finish sending, while the guest waits for the response to end.
func sendDuplex(upstream upstream, to endpoint, req *http.Request) (*http.Response, error) {
	if isWebSocket(req.Header) || req.Body == nil {
		return upstream.send(to, req)
	}
	ctx, cancel := context.WithCancel(req.Context())
	response, err := upstream.send(to, req.WithContext(ctx))
	if err != nil {
		cancel()
		return nil, err
	}
	body := response.Body
	response.Body = readCloser{body, closerFunc(func() error {
		cancel()
		return body.Close()
	})}
	return response, nil
}

func isWebSocket(header http.Header) bool {
	return len(header["Upgrade"]) == 1 && strings.EqualFold(header.Get("Upgrade"), "websocket")
}

// A valuelessContext keeps a context's cancellation and hides its values.
type valuelessContext struct{ context.Context }

func (valuelessContext) Value(any) any { return nil }
