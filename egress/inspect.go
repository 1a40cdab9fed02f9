package egress

import (
	"context"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/sandbox/sandbox/internal/text/printable"
	"github.com/sandbox/sandbox/internal/text/redact"
)

// An inspection is the search of one request for placeholders and real values.
type inspection struct {
	session *session
	rules   *ruleSet
	req     *http.Request

	// values and placeholders map text to the name of its secret. For a placeholder, that text is its mark.
	values, placeholders map[string]string
	// injected names the secrets whose values were put into the request.
	injected []string
	// injectedForms holds each form, plain or base64, in which an injected value was sent.
	injectedForms []string
	// grantor is the last secret that was injected, and sentPlaceholder what stood for it.
	grantor         grantor
	sentPlaceholder string
	// sign is set if the broker named signer has claimed the request.
	sign   Sign
	signer string
	// blocked is set if the search of the body stopped the request.
	blocked atomic.Pointer[Denial]
	// outboundRequest is nil until the request has been authorized.
	outboundRequest *outboundRequest
}

// usedValues remembers each secret's last two values, so that a value which has just been rotated out is still
// recognized, and a Func need not be called for every request.
type usedValues struct {
	mu     sync.Mutex // guards byName
	byName map[string][2]string
}

func (u *usedValues) add(name, value string) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.byName == nil {
		u.byName = map[string][2]string{}
	}
	if last := u.byName[name][0]; last != value {
		u.byName[name] = [2]string{value, last}
	}
}

func (u *usedValues) of(name string) [2]string {
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.byName[name]
}

// gatherValues fills x.values and x.placeholders. It reads each Env and File source afresh.
func (x *inspection) gatherValues() {
	g := x.session.gateway
	x.values = map[string]string{}
	x.placeholders = map[string]string{}
	for _, secret := range x.rules.secrets {
		x.placeholders[g.opts.Identity.mark(secret.name)] = secret.name
		for _, value := range g.knownValues(x.req.Context(), secret) {
			if value != "" {
				x.values[value] = secret.name
			}
		}
	}
}

// knownValues returns a secret's latest value and the one before, or "" for either. It calls no [Func].
func (g *Gateway) knownValues(ctx context.Context, secret binding) [2]string {
	if _, isFunc := secret.source.(Func); secret.source != nil && !isFunc {
		if value, err := secret.value(ctx); err == nil {
			g.used.add(secret.name, value)
		}
	}
	return g.used.of(secret.name)
}

// findSecret returns the name of a secret whose key in among occurs in any of texts.
func findSecret(among map[string]string, texts ...string) (name string, found bool) {
	for text, name := range among {
		if slices.ContainsFunc(texts, func(t string) bool { return strings.Contains(t, text) }) {
			return name, true
		}
	}
	return "", false
}

// loggable returns text as one printable line without any secret's value.
func (x *inspection) loggable(text string) string {
	return printable.Line(redact.New(slices.Collect(maps.Keys(x.values))...).String(text))
}

// checkNoSecrets refuses text that holds a real value or any placeholder.
func (x *inspection) checkNoSecrets(texts ...string) error {
	if name, found := findSecret(x.values, texts...); found {
		return deny(x.session.to, RealSecret, name)
	}
	if name, found := findSecret(x.placeholders, texts...); found {
		return deny(x.session.to, MisplacedPlaceholder, name)
	}
	return nil
}

// watchBody has the body searched for values and placeholders as it streams. No part of a blocked text is sent.
func (x *inspection) watchBody(req *http.Request) {
	if req.Body == nil || req.Body == http.NoBody || len(x.rules.secrets) == 0 {
		return
	}
	to := x.session.to
	seen := map[string]bool{}
	sought := redact.New(slices.AppendSeq(slices.Collect(maps.Keys(x.values)), maps.Keys(x.placeholders))...)
	watched := sought.Watch(req.Body, framingOf(req.Header), func(text string) error {
		name, isReal := x.values[text]
		denial := deny(to, RealSecret, name)
		if !isReal {
			name = x.placeholders[text]
			denial = deny(to, MisplacedPlaceholder, name)
		}
		if isReal || x.rules.strict {
			x.blocked.Store(denial)
			return denial
		}
		if !seen[name] {
			seen[name] = true
			x.session.gateway.emit(to, Event{
				Kind: PlaceholderSeen, Method: x.loggable(req.Method), Path: x.loggable(req.URL.Path), Secrets: []string{name},
			})
		}
		return nil
	})
	req.Body = readCloser{watched, req.Body}
}

type readCloser struct {
	io.Reader
	io.Closer
}
