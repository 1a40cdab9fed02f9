package gate

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/lifecycle"
	"github.com/sandbox/sandbox/internal/text/printable"
	"github.com/sandbox/sandbox/provider"
)

// WithPolicyLocked runs work while the egress policy cannot change, unless ctx ends first.
func (g *Gate) WithPolicyLocked(ctx context.Context, work func() error) error {
	if err := g.lockPolicy(ctx); err != nil {
		return err
	}
	defer g.unlockPolicy()
	return work()
}

func (g *Gate) lockPolicy(ctx context.Context) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	select {
	case g.policyLock <- struct{}{}:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (g *Gate) unlockPolicy() { <-g.policyLock }

// WithGatewayFixed runs work while a sandbox that has no gateway cannot get one, which a memory snapshot
// would not know of. The policy of an existing gateway can change meanwhile, so that a revocation need not wait.
func (g *Gate) WithGatewayFixed(ctx context.Context, work func() error) error {
	if err := g.lockPolicy(ctx); err != nil {
		return err
	}
	if g.Gateway() != nil {
		g.unlockPolicy()
		return work()
	}
	defer g.unlockPolicy()
	return work()
}

// Gateway returns nil until there is a policy.
func (g *Gate) Gateway() *egress.Gateway {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.gateway
}

// PolicyVersion changes whenever the policy does.
func (g *Gate) PolicyVersion() int {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.policyVersion
}

// SetPolicy puts an admitted policy in force. The first one connects the guest to a new gateway.
func (g *Gate) SetPolicy(ctx context.Context, instance provider.Instance, policy egress.Policy) error {
	return g.WithPolicyLocked(ctx, func() error {
		if err := g.life.Check(lifecycle.Work); err != nil {
			return err
		}
		watched := g.watchSecrets(policy)
		watched.Links = slices.Concat(g.opts.Links, policy.Links)
		if err := watched.Check(); err != nil {
			return errs.Invalid("spec", err)
		}
		g.notePolicy(watched) // before anything is decided under it

		var err error
		if gateway := g.Gateway(); gateway != nil {
			err = gateway.SetPolicy(watched)
		} else {
			err = g.openGateway(ctx, instance, watched)
		}
		if err != nil {
			return err
		}
		g.description.Update(func(d *description.Sandbox) { d.Egress = policy })
		g.mu.Lock()
		defer g.mu.Unlock()
		g.policyVersion++
		return nil
	})
}

// openGateway needs the policy lock. If the guest cannot be connected, the sandbox ends.
func (g *Gate) openGateway(ctx context.Context, instance provider.Instance, policy egress.Policy) error {
	d := g.description.Get()
	networker, ok := instance.(provider.Networker)
	if !ok {
		return fmt.Errorf("%s declares egress but cannot open it: %w", d.Actual.Provider, errors.ErrUnsupported)
	}
	gateway, err := g.newGateway(d, policy)
	if err != nil {
		return err
	}
	identity, err := gateway.Identity().MarshalBinary()
	if err != nil {
		return errors.Join(err, gateway.Close())
	}
	err = networker.OpenEgress(ctx, provider.Gateway{
		Authority: gateway.Identity().Certificate(),
		Sandbox:   d.ID,
		LookupSRV: gateway.LookupSRV, LookupTXT: gateway.LookupTXT,
		Serve: func(ctx context.Context, to provider.Destination, accept func() (net.Conn, error)) error {
			return gateway.Serve(ctx, egress.Destination(to), accept)
		},
	})
	if err != nil {
		// The guest may be half way there, trusting an authority that is about to go.
		err = fmt.Errorf("open the sandbox's egress: %w", g.life.Explain(err))
		g.life.Fail(err)
		return errors.Join(err, gateway.Close())
	}

	g.mu.Lock()
	g.gateway = gateway
	g.mu.Unlock()
	g.description.Update(func(d *description.Sandbox) {
		d.HasGateway = true
		d.Settings.Gateway = identity
	})
	if g.life.Check(lifecycle.Work) != nil { // the sandbox began to stop meanwhile, when there was no gateway to close
		g.Disconnect()
	}
	return nil
}

// newGateway returns a gateway whose connections pass the gate, and whose denials are recorded.
func (g *Gate) newGateway(d description.Sandbox, policy egress.Policy) (*egress.Gateway, error) {
	identity, err := d.Settings.Identity()
	if err != nil {
		return nil, err
	}
	opts := g.opts.Egress
	opts.Sandbox = d.ID
	opts.Identity = identity
	opts.Spent = g.Spent()
	opts.Decide = g.decideEgress
	opts.OnEvent = g.noteEgress
	opts.OnValue = func(name, value string) {
		g.noteSecret(name, value)
		if tell := g.opts.Egress.OnValue; tell != nil {
			tell(name, value)
		}
	}
	return egress.New(policy, opts)
}

// noteEgress records a denial, and passes each event on.
func (g *Gate) noteEgress(e egress.Event) {
	if e.Kind == egress.Denied && e.Reason != egress.Refused { // Pass has recorded its own refusals
		action := egressAction(e)
		action.Secrets = e.Secrets
		_ = g.deny(action, string(e.Reason)) // a failure shows on LogFailed
	}
	if e.Kind == egress.Denied {
		g.rememberDenial(e)
	}
	if tell := g.opts.Egress.OnEvent; tell != nil {
		tell(e)
	}
}

// maxDenials is how many destinations [Gate.Denials] has.
const maxDenials = 8

func (g *Gate) rememberDenial(e egress.Event) {
	g.mu.Lock()
	defer g.mu.Unlock()
	isSame := func(other egress.Event) bool { return other.Host == e.Host && other.Port == e.Port }
	if len(g.denials) < maxDenials && !slices.ContainsFunc(g.denials, isSame) {
		g.denials = append(g.denials, e)
	}
}

// Denials returns the first denial of each of the first few destinations.
func (g *Gate) Denials() []egress.Event {
	g.mu.Lock()
	defer g.mu.Unlock()
	return slices.Clone(g.denials)
}

// ReportRefusals has each connection that the guest tries noted as a denial, until there is a policy. It does nothing
// if the engine cannot tell.
func (g *Gate) ReportRefusals(ctx context.Context, instance provider.Instance) error {
	d := g.description.Get()
	reporter, ok := instance.(provider.RefusalReporter)
	if !ok || !d.Actual.Capabilities.Has(provider.Egress) {
		return nil
	}
	return reporter.ReportRefusals(ctx, func(to provider.Destination) {
		const maxName = 253
		g.noteEgress(egress.Event{
			Time: time.Now(), Sandbox: d.ID, Kind: egress.Denied, Reason: egress.NoPolicy,
			Host: printable.Line(to.Host[:min(len(to.Host), maxName)]), Port: to.Port,
		})
	})
}

// modelDenials are the reasons that only a model call is denied for.
var modelDenials = []egress.Reason{egress.TooManyTokens, egress.TooManyModelCalls, egress.UnreadableModelCall}

func egressAction(e egress.Event) audit.Action {
	action := audit.Action{
		Kind: audit.Connection, Op: e.Method, Host: e.Host, Port: e.Port, Path: e.Path, Model: e.Model,
	}
	if e.Kind == egress.ModelCall || slices.Contains(modelDenials, e.Reason) {
		action.Kind = audit.Model
	} else if e.Method != "" && e.Port != 0 { // a look-up has no port, and its method is the record's type
		action.Kind = audit.Request
	}
	return action
}

// decideEgress passes a connection or a request, and before that the use of any secrets in it.
func (g *Gate) decideEgress(ctx context.Context, e egress.Event) (done func(egress.Event), _ error) {
	actions := []audit.Action{egressAction(e)}
	if len(e.Secrets) > 0 {
		use := actions[0]
		use.Kind = audit.Secret
		use.Model = ""
		use.Secrets = slices.Sorted(slices.Values(e.Secrets))
		actions = slices.Insert(actions, 0, use)
	}
	receipt, err := g.Pass(ctx, actions...)
	if err != nil {
		return nil, err
	}
	return func(e egress.Event) {
		receipt.Record(audit.Outcome{
			Error: e.Error, Status: e.Status, Sent: e.Sent, Received: e.Received,
			Model: e.Model, Tokens: audit.Tokens(e.Tokens),
		}, nil)
	}, nil
}

// Spent returns what the sandbox, and those that it replaced, have used of the policy's budgets.
func (g *Gate) Spent() egress.Spent {
	g.mu.Lock()
	gateway, before := g.gateway, g.spentBefore
	g.mu.Unlock()
	if gateway == nil {
		return before
	}
	return gateway.Spent()
}

// Env returns the variables that commands need for the gateway, such as the secrets' placeholders.
func (g *Gate) Env(ctx context.Context) map[string]string {
	gateway := g.Gateway()
	if gateway == nil {
		return nil
	}
	g.readPolicySecrets(ctx) // the gateway itself calls no function to learn what form its value has
	env, known := gateway.Env(), g.seen.byName()
	for _, secret := range g.description.Get().Egress.Secrets {
		if values := known[secret.Name]; len(values) > 0 && env[secret.Name] == gateway.Identity().Placeholder(secret.Name) {
			env[secret.Name] = gateway.Identity().PlaceholderFor(secret.Name, values[len(values)-1])
		}
	}
	return env
}

// Disconnect ends the guest's connections for good.
func (g *Gate) Disconnect() {
	if gateway := g.Gateway(); gateway != nil {
		_ = gateway.Close() // it never fails
	}
}

// CloseGateway is like Disconnect, but first waits for any SetPolicy. It
// follows the closing of the instance, which makes such a call return.
func (g *Gate) CloseGateway() {
	g.policyLock <- struct{}{}
	defer g.unlockPolicy()
	g.Disconnect()
}
