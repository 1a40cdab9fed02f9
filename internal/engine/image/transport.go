//go:build linux

package image

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"github.com/containerd/containerd/v2/core/remotes/docker"

	"github.com/sandbox/sandbox/internal/text/printable"
)

const (
	// maxRetryWait bounds the sum of all the pauses between retries in one pull.
	maxRetryWait = time.Minute
	firstPause   = 250 * time.Millisecond
	// maxLimitWait is the longest wait at a rate limit. A limit that does not say when it ends may last for hours.
	maxLimitWait = 10 * time.Second
	// maxWords is how many bytes of a refusal are read.
	maxWords = 4 << 10
)

var (
	errPlainHTTP = errors.New("only a registry on loopback may use plain HTTP, and only to loopback")

	// busyStatuses are the answers after which a request is retried.
	busyStatuses = []int{
		http.StatusTooManyRequests, http.StatusBadGateway, http.StatusServiceUnavailable, http.StatusGatewayTimeout,
	}
)

// A transport carries one pull or push. It adds what containerd's client lacks: it keeps a login from following a
// redirect, retries while a registry is busy, and times out when a registry is silent.
type transport struct {
	next http.RoundTripper
	// onLoopback says that the registry is on this machine, and so may use plain HTTP.
	onLoopback bool
	// waited is the sum of the pauses so far, in nanoseconds.
	waited atomic.Int64
}

// A statusError is an answer that containerd must not see, since containerd would repeat the request at once, or take
// another host's answer for the registry's own.
type statusError struct {
	host   string
	status int
	// wait is what the answer asked for, if anything.
	wait time.Duration
	// words are the answer's own, safe to print.
	words string
}

func (r *statusError) Error() string {
	text := fmt.Sprintf("%.255q answered %d %s", r.host, r.status, http.StatusText(r.status))
	if r.words != "" {
		text += " (" + r.words + ")"
	}
	if r.wait > 0 {
		text += fmt.Sprint(", and asked for a wait of ", r.wait.Round(time.Second))
	}
	return text
}

// RoundTrip refuses plain HTTP off loopback, drops a login that a redirect would carry to another host, and sends req.
func (t *transport) RoundTrip(req *http.Request) (*http.Response, error) {
	if req.URL.Scheme != "https" && (!t.onLoopback || !docker.IsLocalhost(req.URL.Hostname())) {
		if req.Body != nil {
			req.Body.Close()
		}
		return nil, errPlainHTTP
	}
	first := req
	for first.Response != nil {
		first = first.Response.Request
	}
	elsewhere := address(first.URL) != address(req.URL)
	req = req.Clone(req.Context())
	// A host that has issued a token of its own still gets that.
	if elsewhere && req.Header.Get("Authorization") == first.Header.Get("Authorization") {
		req.Header.Del("Authorization")
	}
	resp, err := t.sendWithRetries(req)
	switch {
	case err != nil:
		return nil, err
	case elsewhere && resp.StatusCode == http.StatusForbidden:
		err = &statusError{host: req.URL.Host, status: resp.StatusCode}
	case req.Method == http.MethodPost && resp.StatusCode < http.StatusMultipleChoices:
		err = checkUploadAddress(resp.Header.Get("Location"))
	}
	if err != nil {
		resp.Body.Close()
		return nil, err
	}
	return resp, nil
}

// address returns the host and port of u, with the scheme's default port filled in.
func address(u *url.URL) string {
	if u.Scheme == "http" {
		return net.JoinHostPort(u.Hostname(), cmp.Or(u.Port(), "80"))
	}
	return net.JoinHostPort(u.Hostname(), cmp.Or(u.Port(), "443"))
}

// sendWithRetries repeats a request while the registry is busy. Containerd repeats uploads itself.
func (t *transport) sendWithRetries(req *http.Request) (*http.Response, error) {
	repeatable := req.Body == nil || req.Method == http.MethodPost && req.GetBody != nil
	for pause := firstPause; ; pause *= 2 {
		resp, err := t.send(req)
		if err != nil || !repeatable || !slices.Contains(busyStatuses, resp.StatusCode) {
			return resp, err
		}
		asked := retryAfter(resp.Header.Get("Retry-After"))
		// Layers are fetched side by side, which may pass a limit of requests a second.
		mayBeBrief := strings.Contains(req.URL.Path, "/blobs/") && pause < time.Second
		if resp.StatusCode == http.StatusTooManyRequests && (asked <= 0 && !mayBeBrief || asked > maxLimitWait) {
			return nil, &statusError{req.URL.Host, resp.StatusCode, asked, t.wordsOf(req, resp)}
		}
		resp.Body.Close()
		wait := max(asked, pause+rand.N(pause/2))
		if wait > maxRetryWait || t.waited.Add(int64(wait)) > int64(maxRetryWait) {
			return nil, &statusError{req.URL.Host, resp.StatusCode, asked, ""}
		}
		select {
		case <-time.After(wait):
		case <-req.Context().Done():
			return nil, req.Context().Err()
		}
		if req.Body != nil {
			if req.Body, err = req.GetBody(); err != nil {
				return nil, err
			}
		}
	}
}

// wordsOf returns what a registry says in a refusal, and closes that. The answer to HEAD has no words, so wordsOf asks
// again.
func (t *transport) wordsOf(req *http.Request, refusal *http.Response) string {
	defer refusal.Body.Close()
	if req.Method == http.MethodHead {
		req = req.Clone(req.Context())
		req.Method = http.MethodGet
		again, err := t.send(req)
		if err != nil {
			return ""
		}
		defer again.Body.Close()
		if again.StatusCode != refusal.StatusCode {
			return ""
		}
		refusal = again
	}
	body, _ := io.ReadAll(io.LimitReader(refusal.Body, maxWords)) // a part is better than nothing
	var said docker.Errors
	if json.Unmarshal(body, &said) == nil && len(said) > 0 {
		return printable.Line(said.Error())
	}
	return printable.Line(fmt.Sprintf("%.400s", bytes.TrimSpace(body)))
}

// retryAfter returns the wait that a Retry-After header asks for, or zero.
func retryAfter(value string) time.Duration {
	if seconds, err := strconv.ParseUint(value, 10, 32); err == nil {
		return time.Duration(seconds) * time.Second
	}
	if date, err := http.ParseTime(value); err == nil {
		return time.Until(date)
	}
	return 0
}
