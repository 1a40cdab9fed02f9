package e2b

import (
	"cmp"
	"context"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
)

const trafficHeader = "E2b-Traffic-Access-Token"

var (
	hostPattern = regexp.MustCompile(`^[\pL\pN_.-]+(:\d+)?$`)
	guestLabel  = regexp.MustCompile(`^(\d{1,5})-([a-z0-9]+)$`)
)

// An address is a guest's port, as a host's name has it.
type address struct {
	id   string
	port int
}

func withoutPort(host string) string {
	if name, _, err := net.SplitHostPort(host); err == nil {
		host = name
	}
	return strings.TrimSuffix(strings.ToLower(host), ".")
}

func (s *Server) addressOf(host string) (_ address, ok bool) {
	label, isBelow := strings.CutSuffix(withoutPort(host), "."+withoutPort(s.opts.Domain))
	match := guestLabel.FindStringSubmatch(label)
	if !isBelow || match == nil {
		return address{}, false
	}
	port, _ := strconv.Atoi(match[1]) // it is digits
	return address{match[2], port}, true
}

func maskedHost(mask string, port int) string {
	return strings.ReplaceAll(mask, "${PORT}", strconv.Itoa(port))
}

func (s *Server) proxy(w http.ResponseWriter, r *http.Request, to address) {
	var err error
	switch e := s.find(to.id); {
	case e == nil:
		err = errGone
	case !e.record.Load().Network.AllowPublicTraffic && !same(r.Header.Get(trafficHeader), e.record.Load().TrafficToken):
		err = refusal(http.StatusForbidden, "send the sandbox's traffic token in %s, or create it with allowPublicTraffic", trafficHeader)
	default:
		err = e.serve(w, r, e.tenant.ports, true, func(w http.ResponseWriter, r *http.Request, g *guest) error {
			e.newProxy(g, to.port).ServeHTTP(w, r)
			return nil
		})
	}
	if err != nil {
		writeError(w, err)
	}
}

func (e *entry) newProxy(g *guest, port int) *httputil.ReverseProxy {
	had := e.record.Load()
	return &httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) {
			r.SetXForwarded()
			r.Out.URL.Scheme, r.Out.URL.Host, r.Out.URL.RawQuery = "http", "guest", r.In.URL.RawQuery
			r.Out.Host = cmp.Or(maskedHost(had.Network.MaskRequestHost, port), r.In.Host)
			r.Out.Header.Del(trafficHeader)
			// A guest's own server may use these names, so they go by their values.
			for name, values := range r.Out.Header {
				if slices.ContainsFunc(values, e.server.holdsToken) {
					r.Out.Header.Del(name)
				}
			}
		},
		ModifyResponse: confineCookies, FlushInterval: -1, ErrorLog: log.New(io.Discard, "", 0),
		Transport: &http.Transport{
			DialContext:       func(ctx context.Context, _, _ string) (net.Conn, error) { return g.Dial(ctx, port) },
			DisableKeepAlives: true, DisableCompression: true, MaxResponseHeaderBytes: 256 << 10,
		},
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) {
			if failure, _ := classify(err); errors.Is(err, syscall.ECONNREFUSED) {
				err = refusal(http.StatusBadGateway, "The sandbox is running, but its port is not open: %d", port)
			} else if failure.Code == http.StatusInternalServerError {
				err = refusal(http.StatusBadGateway, "the guest's server failed: %v", err)
			}
			writeError(w, err)
		},
	}
}

// holdsToken reports whether a header's value has a sandbox's token in it, or an API key as a word.
func (s *Server) holdsToken(value string) bool {
	if strings.Contains(value, tokenPrefix) {
		return true
	}
	words := append(strings.Fields(value), strings.FieldsFunc(value, func(r rune) bool { return strings.ContainsRune(" \t,;:=&?#/\"'", r) })...)
	return slices.ContainsFunc(words, func(word string) bool { return len(word) >= minKey && s.tenantWith(word) != nil })
}

var cookieDomain = regexp.MustCompile(`(?i);\s*domain\s*=[^;]*`)

// confineCookies keeps a guest's server from setting or clearing any for its neighbours, or for the API.
func confineCookies(response *http.Response) error {
	response.Header.Del("Clear-Site-Data")
	for i, cookie := range response.Header["Set-Cookie"] {
		response.Header["Set-Cookie"][i] = cookieDomain.ReplaceAllString(cookie, "")
	}
	return nil
}
