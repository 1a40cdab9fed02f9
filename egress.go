package sandbox

import (
	"context"
	"errors"
	"fmt"
	"net"

	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/provider"
)

// usesEgress is false for a sandbox that needs no gateway, and so has no network.
func (m *Manager) usesEgress(policy egress.Policy) bool {
	return policy.AllowAll || len(policy.Allow)+len(policy.Deny)+len(policy.Routes)+len(policy.Secrets) > 0 || m.cfg.Egress.Approve != nil
}

func (m *Manager) admitEgress(policy egress.Policy) (egress.Policy, error) {
	if err := policy.Check(); err != nil {
		return policy, invalid("spec", err)
	}
	if m.cfg.Ceiling == nil {
		return policy, nil
	}
	policy, err := policy.Under(m.cfg.Ceiling.Egress)
	if err != nil {
		return policy, fmt.Errorf("%w: %w", ErrOverCeiling, err)
	}
	return policy, nil
}

func (b *box) SetEgress(ctx context.Context, policy egress.Policy) (err error) {
	ctx, done := b.begin(ctx, "set-egress")
	defer done(&err)
	policy, err = b.manager().admitEgress(policy)
	if err != nil {
		return err
	}
	if err := b.require(provider.Egress); err != nil {
		return err
	}
	return b.applyEgress(ctx, policy)
}

// lockPolicy takes policyLock, unless ctx ends first.
func (b *box) lockPolicy(ctx context.Context) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	select {
	case b.policyLock <- struct{}{}:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (b *box) unlockPolicy() { <-b.policyLock }

// holdGateway returns the sandbox's gateway. If it has none, it gets none until release is called.
// The policy of an existing gateway can change meanwhile, so that a revocation need not wait.
func (b *box) holdGateway(ctx context.Context) (gateway *egress.Gateway, release func(), err error) {
	if err := b.lockPolicy(ctx); err != nil {
		return nil, nil, err
	}
	gateway = b.gateway.Load()
	if gateway == nil {
		return nil, b.unlockPolicy, nil
	}
	b.unlockPolicy()
	return gateway, func() {}, nil
}

func (b *box) applyEgress(ctx context.Context, policy egress.Policy) error {
	if err := b.lockPolicy(ctx); err != nil {
		return err
	}
	defer b.unlockPolicy()
	if err := b.takesWork(); err != nil {
		return err
	}
	watched := b.watchSecrets(policy)
	b.remarkPolicy(policy) // before anything is decided under it
	if gateway := b.gateway.Load(); gateway != nil {
		return b.notePolicy(policy, gateway, gateway.SetPolicy(watched))
	}
	networker, ok := b.instance.(provider.Networker)
	if !ok {
		return fmt.Errorf("%s declares egress but cannot open it: %w", b.info.Provider, errors.ErrUnsupported)
	}
	gateway, err := egress.New(watched, b.gatewayOptions())
	if err != nil {
		return err
	}
	err = networker.OpenEgress(ctx, provider.Gateway{
		Authority: gateway.Identity().Certificate(),
		Serve: func(ctx context.Context, to provider.Destination, accept func() (net.Conn, error)) error {
			return gateway.Serve(ctx, egress.Destination(to), accept)
		},
	})
	if err != nil {
		// The guest may be half way there, trusting an authority that is about to go.
		err = fmt.Errorf("open its egress: %w", b.explain(err))
		b.destroy(err)
		return errors.Join(err, gateway.Close())
	}
	if b.gateway.Store(gateway); b.takesWork() != nil {
		b.cutOff() // the first attempt came too early
	}
	return b.notePolicy(policy, gateway, nil)
}

// notePolicy keeps what forks and scans need, unless the policy was refused.
func (b *box) notePolicy(policy egress.Policy, gateway *egress.Gateway, refusal error) error {
	if refusal == nil {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.spec.Egress, b.identity = policy, gateway.Identity()
		b.policyVersion++
	}
	return refusal
}

// currentPolicy returns the egress policy in force, and its policyVersion.
func (b *box) currentPolicy() (policy egress.Policy, version int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.spec.Egress, b.policyVersion
}

// spent returns what the sandbox, and those that it replaced, have used of the policy's budgets.
func (b *box) spent() egress.Spent {
	if gateway := b.gateway.Load(); gateway != nil {
		return gateway.Spent()
	}
	return b.spentBefore
}

// cutOff ends the guest's connections for good.
func (b *box) cutOff() {
	if gateway := b.gateway.Load(); gateway != nil {
		_ = gateway.Close() // it never fails
	}
}

// closeEgress comes after the instance is closed, which ends any applyEgress.
func (b *box) closeEgress() error {
	b.policyLock <- struct{}{}
	defer b.unlockPolicy()
	if gateway := b.gateway.Load(); gateway != nil {
		return gateway.Close()
	}
	return nil
}

// envOver returns a command's own variables over those that the engine does not know.
func (b *box) envOver(env map[string]string) map[string]string {
	b.mu.Lock()
	under := b.laterEnv
	b.mu.Unlock()
	if gateway := b.gateway.Load(); gateway != nil {
		under = merged(under, gateway.Env())
	}
	return merged(under, env)
}
