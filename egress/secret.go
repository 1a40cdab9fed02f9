package egress

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"golang.org/x/net/http/httpguts"

	"github.com/sandbox/sandbox/internal/text/decode"
)

// A Secret is a value that the guest uses and never holds. It allows no host by itself.
type Secret struct {
	// Name is the variable in which the guest finds the placeholder.
	Name string
	// For holds rules, as in [Policy.Allow], for the requests that get the real
	// value. The default port is 443. With none, the secret is not bound yet.
	For []string
	// Headers names the headers that may carry the value. The default is Authorization, X-Api-Key, Google's
	// X-Goog-Api-Key, and Azure's Api-Key and Ocp-Apim-Subscription-Key.
	Headers []string
	// Query names the parameters of a URL that may carry it too. Servers tend to log those.
	Query []string
	// Source is read at each use, so a value can rotate.
	Source Source
}

// A Source is an [Env], a [File] or a [Func]. [OAuth] and [Command] return a Func for tokens that expire.
type Source interface {
	read(ctx context.Context) (string, error)
}

// Env is a variable of the host's process.
type Env string

// File is a host file. White space around its text is ignored.
type File string

// Func returns a value. Its errors are not passed on, since they might quote a value.
type Func func(ctx context.Context) (string, error)

const (
	// minSecret is the least length of a value. A shorter value would be found by chance in traffic.
	minSecret  = 8
	maxSecret  = 16 << 10
	maxSecrets = 64
	maxHeaders = 64
)

func (e Env) read(context.Context) (string, error) {
	value, ok := os.LookupEnv(string(e))
	if !ok {
		return "", fmt.Errorf("%s is not set on the host", string(e))
	}
	return value, nil
}

func (f File) read(context.Context) (string, error) {
	file, err := os.Open(string(f))
	if err != nil {
		return "", errors.New("the secret's file cannot be opened")
	}
	defer file.Close()
	// The limit allows for UTF-16, so that a value which is cut off here is still refused as too long.
	data, err := io.ReadAll(io.LimitReader(file, 4*maxSecret))
	if err != nil {
		return "", errors.New("the secret's file cannot be read")
	}
	return decode.Text(data), nil
}

func (f Func) read(ctx context.Context) (string, error) {
	value, err := f(ctx)
	if harmless, ok := errors.AsType[sourceError](err); ok {
		return "", harmless
	}
	if err != nil {
		return "", errors.New("the secret's function failed")
	}
	return value, nil
}

var errNoSource = errors.New("the secret has no source")

// Value reads the secret now. The value may have several lines. Its errors never quote it.
func (s Secret) Value(ctx context.Context) (string, error) {
	b, err := Secret{Name: s.Name, Source: s.Source}.bind()
	if err != nil {
		return "", fmt.Errorf("secret %.64q: %w", s.Name, err)
	}
	if s.Source == nil {
		return "", fmt.Errorf("secret %.64q: %w", s.Name, errNoSource)
	}
	return b.text(ctx)
}

// A binding is a secret that has been checked.
type binding struct {
	name   string
	rules  []rule
	places []place
	source Source
}

// A place is a part of a request that may carry a secret.
type place struct{ kind, name string }

// The kinds of place. Every secret may be among the credentials in a request for a token.
const (
	inHeader = "header"
	inQuery  = "parameter"
	inForm   = "field"
)

var defaultHeaders = []string{"Authorization", "X-Api-Key", "X-Goog-Api-Key", "Api-Key", "Ocp-Apim-Subscription-Key"}

var variableName = regexp.MustCompile(`^[A-Za-z_]\w*$`)

// addSecrets validates secrets and adds them to s.
func (s *ruleSet) addSecrets(secrets []Secret) error {
	if len(secrets) > maxSecrets {
		return fmt.Errorf("more than %d secrets", maxSecrets)
	}
	rules := 0
	for _, secret := range secrets {
		b, err := secret.bind()
		if err != nil {
			return fmt.Errorf("secret %.64q: %w", secret.Name, err)
		}
		if slices.ContainsFunc(s.secrets, func(other binding) bool { return other.name == b.name }) {
			return fmt.Errorf("secret %.64q: the name is given twice", secret.Name)
		}
		rules += len(b.rules)
		if rules > maxRules {
			return fmt.Errorf("more than %d rules in all the secrets", maxRules)
		}
		s.secrets = append(s.secrets, b)
	}
	return nil
}

// bind validates s and parses its rules. It does not read the value.
func (s Secret) bind() (b binding, err error) {
	b = binding{name: s.Name, source: s.Source}
	if !variableName.MatchString(s.Name) {
		return b, errors.New("a secret's name must be that of a variable")
	}
	function, isFunc := s.Source.(Func)
	if len(s.For) > 0 && s.Source == nil || isFunc && function == nil {
		return b, errNoSource
	}
	if len(s.Headers)+len(s.Query) > maxHeaders {
		return b, fmt.Errorf("more than %d headers", maxHeaders)
	}
	if len(s.Headers) == 0 {
		s.Headers = defaultHeaders
	}
	for _, name := range s.Query {
		if name == "" {
			return b, errors.New("a parameter of the query needs a name")
		}
		b.places = append(b.places, place{inQuery, name})
	}
	for _, name := range s.Headers {
		if !httpguts.ValidHeaderFieldName(name) || strings.EqualFold(name, "Host") {
			return b, fmt.Errorf("%q is not a header that can carry a secret", name)
		}
		b.places = append(b.places, place{inHeader, http.CanonicalHeaderKey(name)})
	}
	b.rules, err = Policy{}.expand(s.For, securePort)
	return b, err
}

// covers reports whether any request to an endpoint could get the secret.
func (b binding) covers(to endpoint) bool {
	return slices.ContainsFunc(b.rules, func(r rule) bool { return r.covers(to) })
}

// appliesTo reports whether req may get the secret.
func (b binding) appliesTo(to endpoint, req *http.Request) bool {
	return slices.ContainsFunc(b.rules, func(r rule) bool {
		return r.covers(to) && r.matches(req) && (!r.hasMethodOrPath() || !isAmbiguousRequest(req))
	})
}

// keepsSecrets reports whether req may use, under s, each secret that it could use under old.
func (s *ruleSet) keepsSecrets(old *ruleSet, to endpoint, req *http.Request) bool {
	return !slices.ContainsFunc(old.secrets, func(before binding) bool {
		return before.appliesTo(to, req) && !slices.ContainsFunc(s.secrets, func(now binding) bool {
			return now.name == before.name && now.appliesTo(to, req) && isSubset(before.places, now.places)
		})
	})
}

// value is like text, and checks that a header can carry the value.
func (b binding) value(ctx context.Context) (string, error) {
	value, err := b.text(ctx)
	if err == nil && !httpguts.ValidHeaderFieldValue(value) {
		return "", fmt.Errorf("secret %s is unavailable: the value has a line break, which no header can carry", b.name)
	}
	return value, err
}

// text reads the secret from its source.
func (b binding) text(ctx context.Context) (string, error) {
	value, err := b.source.read(ctx)
	value = strings.TrimSpace(value)
	switch {
	case errors.As(err, new(unavailableError)): // the source is a function that has read this secret
		return "", err
	case err != nil:
	case len(value) < minSecret || len(value) > maxSecret:
		err = fmt.Errorf("the value must have between %d and %d bytes", minSecret, maxSecret)
	case strings.ContainsFunc(value, func(r rune) bool { return unicode.IsControl(r) && !unicode.IsSpace(r) }):
		err = errors.New("the value has a control character")
	default:
		return value, nil
	}
	return "", sourceError{unavailableError{b.name, err}}
}

type unavailableError struct {
	name  string
	cause error
}

func (e unavailableError) Error() string {
	return fmt.Sprintf("secret %s is unavailable: %v", e.name, e.cause)
}
