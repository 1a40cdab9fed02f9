package e2b

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/http"
	"net/http/httputil"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/server/preview"
)

// trafficHeader carries the token that a sandbox's ports need, unless they are public.
const trafficHeader = "E2b-Traffic-Access-Token"

var (
	hostPattern = regexp.MustCompile(`^[\pL\pN_.-]+(:\d+)?$`)
	guestLabel  = regexp.MustCompile(`^(\d{1,5})-([a-z0-9]+)$`)
)

// An address is a sandbox and one of its ports, as the host name PORT-ID.DOMAIN gives them.
type address struct {
	id   string
	port int
}

// withoutPort returns the name in a Host header, in lower case and without a final dot.
func withoutPort(host string) string {
	if name, _, err := net.SplitHostPort(host); err == nil {
		host = name
	}
	return strings.TrimSuffix(strings.ToLower(host), ".")
}

// addressOf parses a Host header, and reports whether it names a sandbox's port.
func (s *Server) addressOf(host string) (_ address, ok bool) {
	label, isBelow := strings.CutSuffix(withoutPort(host), "."+withoutPort(s.opts.Domain))
	match := guestLabel.FindStringSubmatch(label)
	if !isBelow || match == nil {
		return address{}, false
	}
	port, _ := strconv.Atoi(match[1]) // the pattern matches only digits
	return address{match[2], port}, true
}

// maskedHost returns the Host header that a client's maskRequestHost gives for a port.
func maskedHost(mask string, port int) string {
	return strings.ReplaceAll(mask, "${PORT}", strconv.Itoa(port))
}

// proxy passes a request on to a port in a sandbox, if that port is public or the request has the traffic token.
// It returns an error only if it has written nothing.
func (s *Server) proxy(w http.ResponseWriter, r *http.Request, to address) error {
	e := s.find(to.id)
	if e == nil {
		return errGone
	}
	had := e.record.Load()
	if !had.Network.AllowPublicTraffic && !equalSecrets(r.Header.Get(trafficHeader), had.TrafficToken) {
		return statusError(http.StatusForbidden,
			"send the sandbox's traffic token in %s, or create it with allowPublicTraffic", trafficHeader)
	}
	leave, err := e.tenant.ports.enter()
	if err != nil {
		return err
	}
	defer leave()
	admit(r)
	e.newProxy(to.port).ServeHTTP(w, r)
	return nil
}

// wakeGrace is how long after a resume a request waits for a port. Otherwise a closed port is reported at once.
const wakeGrace = 10 * time.Second

// newProxy returns a handler for one request to a port in the sandbox, which keeps every token and API key from the
// guest.
func (e *entry) newProxy(port int) *preview.Handler {
	handler := &preview.Handler{Port: port}
	handler.Wake = func(ctx context.Context) (sandbox.Sandbox, error) {
		inst, err := e.ensureRunning(ctx, true)
		if err != nil {
			return nil, err
		}
		inst.mayHaveWritten.Store(true)
		handler.PortWait = cmp.Or(time.Until(inst.woken.Add(wakeGrace)), -1)
		return inst.Sandbox, nil
	}
	handler.Rewrite = func(r *httputil.ProxyRequest) {
		r.Out.Host = cmp.Or(maskedHost(e.record.Load().Network.MaskRequestHost, port), r.In.Host)
		r.Out.Header.Del(trafficHeader)
		// A guest's own server may use headers such as X-Api-Key, so a header is removed by its value.
		for name, values := range r.Out.Header {
			if slices.ContainsFunc(values, e.server.holdsToken) {
				r.Out.Header.Del(name)
			}
		}
	}
	handler.OnError = func(w http.ResponseWriter, _ *http.Request, err error) {
		_, isOwn := errors.AsType[*apiError](err)
		failure, _ := classify(err)
		if errors.Is(err, syscall.ECONNREFUSED) {
			err = statusError(http.StatusBadGateway, "The sandbox is running, but its port is not open: %d", port)
		} else if failure.Code == http.StatusInternalServerError && !isOwn {
			err = statusError(http.StatusBadGateway, "the guest's server failed: %s", failure.Message)
		}
		writeError(w, err)
	}
	return handler
}

// holdsToken reports whether a header's value has a sandbox's token in it, or an API key as a word.
func (s *Server) holdsToken(value string) bool {
	if strings.Contains(value, tokenPrefix) {
		return true
	}
	isSeparator := func(r rune) bool { return strings.ContainsRune(" \t,;:=&?#/\"'", r) }
	isKey := func(word string) bool { return len(word) >= minKey && s.tenantWith(word) != nil }
	// The value is also split at spaces alone, since a key may itself have one of the separators in it.
	words := slices.Concat(strings.Fields(value), strings.FieldsFunc(value, isSeparator))
	return slices.ContainsFunc(words, isKey)
}
