package egress

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/oauth2"
	"golang.org/x/sync/singleflight"

	"github.com/sandbox/sandbox/internal/text/decode"
)

const (
	// unknownLifetime is how long a command's token is kept if nothing says when it expires.
	unknownLifetime = time.Minute
	// A token is renewed maxEarly before it expires, or after three quarters of its life if that is later.
	maxEarly = time.Minute
	// retryDelay keeps a source that fails, or that gives a token which is about to expire, from being asked at each use.
	retryDelay     = time.Second
	refreshTimeout = time.Minute
	// slowRefresh is how long a request waits for a new token while the old one is still valid.
	slowRefresh = 5 * time.Second
)

// OAuth returns a source of access tokens. It keeps each until shortly before it expires, and then has one refresh in
// progress however many requests wait. Make it once, and share it among sandboxes.
func OAuth(source oauth2.TokenSource) Func {
	return (&expiring{fetch: func(context.Context) (*oauth2.Token, error) { return source.Token() }}).read
}

// Command is like [OAuth] for a program on the host that prints a token, such as "gh", "auth", "token". No shell reads
// args. A token's expiry is its own, if it is a JSON web token, or that of a JSON object with "access_token" and
// "expires_in". Any other token is kept for a minute.
func Command(args ...string) Func {
	args = slices.Clone(args)
	return (&expiring{fetch: func(ctx context.Context) (*oauth2.Token, error) { return runForToken(ctx, args) }}).read
}

// A sourceError is known not to quote a value, so it is passed on.
type sourceError struct{ error }

func (e sourceError) Unwrap() error { return e.error }

func runForToken(ctx context.Context, args []string) (*oauth2.Token, error) {
	if len(args) == 0 {
		return nil, sourceError{errors.New("the secret's command is empty")}
	}
	cmd := exec.CommandContext(ctx, args[0], args[1:]...)
	cmd.WaitDelay = time.Second // a helper that the program leaves running may hold its output
	output, err := cmd.Output()
	if err != nil && !errors.Is(err, exec.ErrWaitDelay) {
		cause := "could not be started"
		if cmd.ProcessState != nil {
			cause = "ended with " + cmd.ProcessState.String()
		}
		return nil, sourceError{fmt.Errorf("the secret's command, %s, %s", filepath.Base(args[0]), cause)}
	}
	token := &oauth2.Token{AccessToken: strings.TrimSpace(decode.Text(output))}
	if text := token.AccessToken; strings.HasPrefix(text, "{") {
		token.AccessToken = ""
		if json.Unmarshal([]byte(text), token) != nil || token.AccessToken == "" {
			return nil, sourceError{errors.New(`the secret's command printed JSON with no "access_token"`)}
		}
	}
	if token.ExpiresIn > 0 {
		token.Expiry = time.Now().Add(time.Duration(token.ExpiresIn) * time.Second)
	}
	token.Expiry = cmp.Or(token.Expiry, jwtExpiry(token.AccessToken), time.Now().Add(unknownLifetime))
	return token, nil
}

// jwtExpiry returns the claim "exp" of a JSON web token, or the zero time.
func jwtExpiry(token string) time.Time {
	_, rest, _ := strings.Cut(token, ".")
	encoded, _, _ := strings.Cut(rest, ".")
	text, _ := base64.RawURLEncoding.DecodeString(encoded) // any other token has no claims
	var claims struct{ Exp float64 }
	if json.Unmarshal(text, &claims) != nil || claims.Exp == 0 {
		return time.Time{}
	}
	return time.Unix(int64(claims.Exp), 0)
}

// expiring caches the tokens of fetch.
type expiring struct {
	fetch      func(context.Context) (*oauth2.Token, error)
	refreshing singleflight.Group

	mu sync.Mutex // guards the rest
	// token is the last that was fetched. failure is the error of the last fetch, if that failed.
	token   *oauth2.Token
	failure error
	// renewAt is when to fetch again.
	renewAt time.Time
}

func (e *expiring) read(ctx context.Context) (string, error) {
	if value, isDue, err := e.cached(); !isDue {
		return value, err
	}
	refreshed := e.refreshing.DoChan("", e.refresh)
	// A TokenSource takes no context, so its refresh may never end.
	for _, timeout := range []time.Duration{slowRefresh, refreshTimeout} {
		select {
		case <-refreshed:
			value, _, err := e.cached()
			return value, err
		case <-time.After(timeout):
			if value := e.unexpired(); value != "" {
				return value, nil
			}
		case <-ctx.Done():
			return "", ctx.Err()
		}
	}
	return "", sourceError{errors.New("the secret's source has not answered")}
}

// unexpired returns the last token if it is known to be valid, and otherwise "".
func (e *expiring) unexpired() string {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.token == nil || !time.Now().Round(0).Before(e.token.Expiry) {
		return ""
	}
	return e.token.AccessToken
}

// cached returns the last token. After a failure, it does so only while that is still valid.
func (e *expiring) cached() (value string, isDue bool, _ error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	now := time.Now().Round(0) // by the wall clock, which goes on while a laptop sleeps
	isDue = !now.Before(e.renewAt)
	if e.token == nil || e.failure != nil && !now.Before(e.token.Expiry) {
		return "", isDue, e.failure
	}
	return e.token.AccessToken, isDue, nil
}

// refresh has a context of its own, since other requests wait for it when the first has gone.
func (e *expiring) refresh() (any, error) {
	if _, isDue, _ := e.cached(); !isDue {
		return nil, nil
	}
	ctx, cancel := context.WithTimeout(context.Background(), refreshTimeout)
	defer cancel()
	token, err := e.fetch(ctx)
	if err == nil && token == nil {
		err = errors.New("no token")
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.failure = err
	wait := retryDelay
	if err == nil {
		e.token = token
		left := time.Until(cmp.Or(token.Expiry, time.Now().Add(unknownLifetime)))
		if left > 0 {
			wait = max(left-min(left/4, maxEarly), min(left, retryDelay))
		}
	}
	e.renewAt = time.Now().Add(wait).Round(0)
	return nil, nil
}
