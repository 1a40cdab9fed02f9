package sandbox

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/egress"
)

// gatewayOptions put the gate and the log in a gateway's way.
func (b *box) gatewayOptions() egress.Options {
	opts := b.shared.cfg.Egress
	opts.Sandbox, opts.Identity, opts.Decide = b.info.ID, b.identity, b.decideEgress
	opts.Spent = b.spentBefore
	opts.OnEvent = func(e egress.Event) {
		if e.Kind == egress.Denied && e.Reason != egress.Refused { // the gate has recorded its own
			action := actionOf(e)
			action.Secrets = e.Secrets
			_ = b.deny(action, string(e.Reason)) // supervise hears of it
		}
		if tell := b.shared.cfg.Egress.OnEvent; tell != nil {
			tell(e)
		}
	}
	return opts
}

func actionOf(e egress.Event) audit.Action {
	action := audit.Action{Kind: audit.Connection, Op: e.Method, Host: e.Host, Port: e.Port, Path: e.Path, Model: e.Model}
	if e.Kind == egress.ModelCall || slices.Contains([]egress.Reason{egress.TooManyTokens, egress.TooManyModelCalls, egress.UnreadableModelCall}, e.Reason) {
		action.Kind = audit.Model
	} else if e.Method != "" {
		action.Kind = audit.Request
	}
	return action
}

func (b *box) decideEgress(ctx context.Context, e egress.Event) (func(egress.Event), error) {
	actions := []audit.Action{actionOf(e)}
	if len(e.Secrets) > 0 {
		use := actions[0]
		use.Kind, use.Model, use.Secrets = audit.Secret, "", slices.Sorted(slices.Values(e.Secrets))
		actions = slices.Insert(actions, 0, use)
	}
	receipt, err := b.pass(ctx, actions...)
	if err != nil {
		return nil, err
	}
	return func(e egress.Event) {
		receipt.done(audit.Outcome{
			Error: e.Error, Status: e.Status, Sent: e.Sent, Received: e.Received, Model: e.Model, Tokens: audit.Tokens(e.Tokens),
		}, nil)
	}, nil
}

func (b *box) remarkPolicy(p egress.Policy) {
	rules := audit.Rules{AllowAll: p.AllowAll, Allow: withGroups(p.Allow, p.Groups), Deny: withGroups(p.Deny, p.Groups)}
	for _, route := range p.Routes {
		rules.Routes = append(rules.Routes, route.Host+"="+cmp.Or(route.Address, "handler"))
	}
	for _, secret := range p.Secrets {
		for _, rule := range secret.For {
			rules.Secrets = append(rules.Secrets, secret.Name+"@"+rule)
		}
	}
	rules.Options = setOnly(map[string]any{
		"inspectAll": p.InspectAll, "strict": p.Strict, "maxConnections": p.MaxConnections, "maxBytes": p.MaxBytes, "maxTokens": p.MaxTokens,
		"approve": b.shared.cfg.Egress.Approve != nil,
	})
	b.remark(audit.Record{Action: audit.Action{Kind: audit.Policy}, Rules: rules})
}

func withGroups(rules []string, groups map[string][]string) (all []string) {
	for _, rule := range rules {
		if name, isGroup := strings.CutPrefix(strings.TrimSpace(rule), "@"); isGroup {
			all = append(all, groups[name]...)
		} else {
			all = append(all, rule)
		}
	}
	return all
}

// watchSecrets returns a policy whose functions pass each value that they give to noteSecret.
func (b *box) watchSecrets(p egress.Policy) egress.Policy {
	p.Secrets = slices.Clone(p.Secrets)
	var readers []func(context.Context)
	for i, secret := range p.Secrets {
		_, isFunc := secret.Source.(egress.Func)
		var isKnown atomic.Bool
		hide := func(ctx context.Context) (string, error) {
			value, err := secret.Value(ctx)
			if err == nil {
				b.noteSecret(secret.Name, value)
				isKnown.Store(true)
			}
			return value, err
		}
		read := func(ctx context.Context) {
			if !isFunc || !isKnown.Load() { // a function may be slow, or mint a value
				_, _ = hide(ctx) // one that has no value cannot be given away
			}
		}
		if readers = append(readers, read); isFunc {
			p.Secrets[i].Source = egress.Func(hide)
		} else {
			read(context.Background())
		}
	}
	b.secretReaders.Store(&readers)
	return p
}

// noteSecret keeps an egress secret's value out of later saves and records.
func (b *box) noteSecret(name, value string) {
	b.seen.add(name, value)
	if b.log != nil {
		b.log.Hide(value)
		b.keepLateHidden()
	}
}

// keepLateHidden keeps values that keep changing from pushing those that commands were given out of the log's memory.
func (b *box) keepLateHidden() {
	if b.valuesHidden.Add(1)%512 == 0 {
		late, _ := b.lateWith(nil)
		b.hideAll(late)
	}
}

func (b *box) hideAll(values map[string][]string) {
	for _, value := range slices.Concat(slices.Collect(maps.Values(values))...) {
		b.log.Hide(value)
	}
}

// hideSecrets comes before a record of the caller's own text, which may hold one by mistake.
func (b *box) hideSecrets(ctx context.Context) {
	if readers := b.secretReaders.Load(); readers != nil {
		for _, read := range *readers {
			read(ctx)
		}
	}
}
