// Package gate is the one point at which a sandbox's actions are decided and recorded.
//
// A [Gate] asks the program's Decide function, writes the answer to the signed log, and only then lets the
// action go ahead. It also owns what its decisions depend on: the gateway through which all the guest's
// connections pass, and the secret values that must stay out of the log and out of snapshots.
package gate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/lifecycle"
)

// A Decider has the last word on an action, and refuses it with an error.
type Decider func(context.Context, description.Listing, audit.Action) error

// Options set up a Gate.
type Options struct {
	// Links are added to every policy. They lead to the other members of the sandbox's group.
	Links []egress.Link
	// Decide may be nil, which allows all that the spec allows.
	Decide Decider
	// Egress sets up each gateway.
	Egress egress.Options
	// SourceTimeout bounds the wait for the secrets' sources before a scan.
	SourceTimeout time.Duration
	// MaskInherited, if set, hides in a text the secrets that commands were given under an earlier owner.
	MaskInherited func(string) string
}

// A Gate belongs to one sandbox. It is safe for concurrent use once OpenLog has returned.
type Gate struct {
	opts        Options
	life        *lifecycle.Machine
	description *description.Current
	// log is nil if nothing is recorded.
	log logWriter

	// seen holds the values that egress secrets have had, which every save is scanned for.
	seen seenSecrets
	// policyLock is held while the egress policy changes, or must not. It is taken after the lifecycle's
	// exclusive lock, and is a channel so that a context can give up on it.
	policyLock chan struct{}

	// mu guards the rest.
	mu sync.Mutex
	// gateway is nil until there is a policy, and policyVersion counts the policies that it has had.
	gateway       *egress.Gateway
	policyVersion int
	denials       []egress.Event
	// spentBefore is what the sandboxes that this one replaced had used of the policy's budgets.
	spentBefore egress.Spent
	// commandSecrets holds, by name, the real values that commands were given. It is replaced, never changed.
	commandSecrets map[string][]string
	// secretReaders each note the present value of one of the policy's secrets.
	secretReaders []func(context.Context)
	// maskCount counts the values that the log has been told to mask.
	maskCount int
	// suspectedBefore is for OpenLog: see Carryover.
	suspectedBefore [][]byte
}

// A Carryover is what a fork or a successor takes over from another sandbox's gate, since its
// files and memory may hold the same secrets. The zero value is for a sandbox that is new.
type Carryover struct {
	commandSecrets map[string][]string
	seen           []seenValue
	// suspected holds the values that the log masks because of a name or a shape.
	suspected [][]byte
	spent     egress.Spent
}

// New returns a gate that has no log and no gateway yet.
func New(opts Options, life *lifecycle.Machine, d *description.Current, from Carryover) *Gate {
	return &Gate{
		opts:            opts,
		life:            life,
		description:     d,
		seen:            seenSecrets{values: slices.Clone(from.seen)},
		policyLock:      make(chan struct{}, 1),
		spentBefore:     from.spent,
		commandSecrets:  from.commandSecrets,
		suspectedBefore: from.suspected,
	}
}

// ForFork returns what a fork takes over. A fork has the policy's budgets afresh.
func (g *Gate) ForFork() Carryover {
	return Carryover{commandSecrets: g.givenToCommands(), seen: g.seen.list(), suspected: g.SuspectedSecrets()}
}

// ForSuccessor returns what the sandbox that replaces this one takes over.
func (g *Gate) ForSuccessor() Carryover {
	c := g.ForFork()
	c.spent = g.Spent()
	return c
}

// FromLastOwner returns what an adopter takes over: the result of SuspectedSecrets and of Spent.
func FromLastOwner(suspected [][]byte, spent egress.Spent) Carryover {
	return Carryover{suspected: suspected, spent: spent}
}

// Pass decides on actions. They may go ahead together, once that is on the disk, or not at all.
// The receipt is for the last of them.
func (g *Gate) Pass(ctx context.Context, actions ...audit.Action) (*Receipt, error) {
	// The caller's own text may hold a secret by mistake. A guest has none to put in its traffic.
	if actions[0].Host == "" {
		g.readPolicySecrets(ctx)
	}
	records := make([]audit.Record, len(actions))
	for i, action := range actions {
		if refusal := g.ask(ctx, action); refusal != nil {
			return nil, errors.Join(refused(action, refusal), g.deny(action, refusal.Error()))
		}
		records[i] = audit.Record{Action: action, Verdict: audit.Allowed}
	}
	seq, err := g.append(records...)
	if err != nil {
		return nil, err
	}
	return &Receipt{gate: g, seq: seq}, nil
}

// ask returns the Decider's refusal, if any. It gives up when the sandbox ends.
func (g *Gate) ask(ctx context.Context, action audit.Action) error {
	if g.opts.Decide == nil {
		return nil
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	alive := g.life.Context()
	defer context.AfterFunc(alive, func() { cancel(context.Cause(alive)) })()
	return g.opts.Decide.ask(ctx, g.description.Get().Listing(g.life.LastLiveState()), action)
}

// ask gives the Decider a copy of the action. An answer that comes after ctx has ended allows nothing.
func (decide Decider) ask(ctx context.Context, sandbox description.Listing, action audit.Action) error {
	action.Args = slices.Clone(action.Args)
	action.Env = slices.Clone(action.Env)
	action.Secrets = slices.Clone(action.Secrets)
	refusal := decide(ctx, sandbox, action)
	return cmp.Or(context.Cause(ctx), refusal)
}

func refused(action audit.Action, refusal error) error {
	return fmt.Errorf("%w the %s: %w", errs.ErrRefused, action.Kind, refusal)
}

// deny records a refusal, whoever made it.
func (g *Gate) deny(action audit.Action, reason string) error {
	_, err := g.append(audit.Record{Action: action, Verdict: audit.Denied, Reason: reason})
	return err
}

// A Receipt is an allowed action whose outcome is still to be recorded.
type Receipt struct {
	// Sent counts the bytes that left the guest, and Received those that entered it.
	Sent, Received atomic.Int64

	gate *Gate
	seq  int64
	once sync.Once
}

// Record records the action's outcome. Only the first call counts.
func (r *Receipt) Record(outcome audit.Outcome, err error) {
	r.once.Do(func() {
		outcome.Sent += r.Sent.Load()
		outcome.Received += r.Received.Load()
		if err != nil {
			outcome.Error = err.Error()
		}
		r.gate.note(audit.Record{Action: audit.Action{Kind: audit.Done}, Of: r.seq, Outcome: outcome})
	})
}

// Finish records an outcome that is only a failure or none, and returns err.
func (r *Receipt) Finish(err error) error {
	r.Record(audit.Outcome{}, err)
	return err
}
