package egress

import (
	"errors"
	"fmt"
	"time"
)

// An Event is something that a gateway did. It never holds a secret's value, a
// header's value, a query or a body.
type Event struct {
	Time    time.Time `json:"time"`
	Sandbox string    `json:"sandbox,omitzero"`
	Kind    Kind      `json:"kind"`
	Host    string    `json:"host"`
	Port    int       `json:"port"`

	// Method, Path and Status are set if the gateway saw a request.
	Method string `json:"method,omitzero"`
	Path   string `json:"path,omitzero"`
	Status int    `json:"status,omitzero"`
	// Secrets names the secrets that were injected, or whose placeholder or value was found.
	Secrets []string `json:"secrets,omitzero"`
	// Model is the model that a [ModelCall] asks for and, at its end, the model that answered.
	Model  string `json:"model,omitzero"`
	Tokens Tokens `json:"tokens,omitzero"`

	Reason Reason `json:"reason,omitzero"`
	// Detail is that of the [Denial].
	Detail string `json:"detail,omitzero"`
	// Error says why an allowed host could not be reached.
	Error string `json:"error,omitzero"`
	// Sent and Received count the bytes of a connection or of bodies, as the guest sees them.
	Sent     int64 `json:"sent,omitzero"`
	Received int64 `json:"received,omitzero"`
}

// Kind is what an [Event] is about.
type Kind string

// The kinds of event.
const (
	// Connection is the end of a connection that was allowed.
	Connection Kind = "connection"
	// Request is a request that was inspected and answered, a WebSocket, or a broker's [Use].
	Request Kind = "request"
	// ModelCall is the end of a request to a model's API.
	ModelCall Kind = "model-call"
	// Lookup is a DNS query that was allowed. Its Method is the record's type, and it has no Port.
	Lookup Kind = "lookup"
	// Denied has a Reason.
	Denied Kind = "denied"
	// Failed has an Error.
	Failed Kind = "failed"
	// PlaceholderSeen is a placeholder in a body, which passed unchanged.
	PlaceholderSeen Kind = "placeholder-seen"
)

// A Reason is why something was denied.
type Reason string

// The reasons.
const (
	NotAllowed           Reason = "not-allowed"
	NoPolicy             Reason = "no-policy"
	NotAName             Reason = "not-a-name"
	NotPublic            Reason = "not-public"
	NameMismatch         Reason = "name-mismatch"
	WrongProtocol        Reason = "wrong-protocol"
	RequestNotAllowed    Reason = "request-not-allowed"
	MisplacedPlaceholder Reason = "misplaced-placeholder"
	RealSecret           Reason = "real-secret"
	UnreadableResponse   Reason = "unreadable-response"
	TooManyConnections   Reason = "too-many-connections"
	TooManyApprovals     Reason = "too-many-approvals"
	TooManyBytes         Reason = "too-many-bytes"
	TooManyTokens        Reason = "too-many-tokens"
	TooManyModelCalls    Reason = "too-many-model-calls"
	UnreadableModelCall  Reason = "unreadable-model-call"
	BrokerRefused        Reason = "broker-refused"
	Revoked              Reason = "revoked"
	Refused              Reason = "refused"
)

// explanations gives each reason in words. Each follows "egress to HOST:PORT denied: ".
var explanations = map[Reason]string{
	NotAllowed:           "the egress policy does not allow it",
	NoPolicy:             "the sandbox has no egress policy",
	NotAName:             "only host names can be reached",
	NotPublic:            "the name resolves to an address that is not public",
	NameMismatch:         "the TLS or HTTP request names another host",
	WrongProtocol:        "only HTTP or TLS may be spoken to this host",
	RequestNotAllowed:    "the egress policy does not allow this method or path",
	MisplacedPlaceholder: "a secret's placeholder was sent where that secret is not bound",
	RealSecret:           "the request holds a secret's real value",
	UnreadableResponse:   "the response is encoded in a way that could hide a secret",
	TooManyConnections:   "the sandbox has too many connections open",
	TooManyApprovals: fmt.Sprintf("no rule names the host, and the sandbox has asked for approval of %d hosts already",
		maxApprovals),
	TooManyBytes:        "the sandbox has reached its limit on traffic",
	TooManyTokens:       "the sandbox has used its budget of tokens",
	TooManyModelCalls:   "the sandbox is sending too many large model calls at once",
	UnreadableModelCall: "the sandbox has a budget of tokens, and this call's could not be counted",
	BrokerRefused:       "the broker does not allow it",
	Revoked:             "the egress policy has changed",
	Refused:             "the sandbox's host refused it",
}

// ErrDenied is matched by a [*Denial].
var ErrDenied = errors.New("egress: denied")

// A Denial is a refusal by the gateway. The guest is shown the same text.
type Denial struct {
	Host   string
	Port   int
	Reason Reason
	// Secrets names the secrets that the denial concerns.
	Secrets []string
	// Detail, if set, says more of the cause, or what would allow it.
	Detail string
}

func deny(to endpoint, reason Reason, secrets ...string) *Denial {
	return &Denial{Host: to.host, Port: to.port, Reason: reason, Secrets: secrets}
}

func (d *Denial) Error() string {
	if d.Port == 0 { // a look-up
		return fmt.Sprintf("egress to %s denied: %s", d.Host, explanations[d.Reason])
	}
	text := fmt.Sprintf("egress to %s:%d denied: %s", d.Host, d.Port, explanations[d.Reason])
	if d.Detail != "" {
		text += "; " + d.Detail
	}
	return text
}

func (d *Denial) Unwrap() error { return ErrDenied }

// stamp returns event with the time, the sandbox and the endpoint filled in.
func (g *Gateway) stamp(to endpoint, event Event) Event {
	event.Time = time.Now()
	event.Sandbox = g.opts.Sandbox
	event.Host, event.Port = to.host, to.port
	return event
}

func (g *Gateway) emit(to endpoint, event Event) { g.opts.OnEvent(g.stamp(to, event)) }

// report emits the event for an error, and returns the error.
func (g *Gateway) report(to endpoint, event Event, err error) error {
	if denial, ok := errors.AsType[*Denial](err); ok {
		event.Kind = Denied
		event.Reason = denial.Reason
		event.Detail = denial.Detail
		event.Secrets = denial.Secrets
	} else {
		event.Kind = Failed
		event.Error = err.Error()
	}
	g.emit(to, event)
	return err
}
