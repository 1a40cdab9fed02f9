package sandbox

import (
	"context"
	"errors"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/sandbox/sandbox/internal/ledger"
)

const scope = "github.com/sandbox/sandbox"

const (
	idKey        = attribute.Key("sandbox.id")
	providerKey  = attribute.Key("sandbox.provider")
	stateKey     = attribute.Key("sandbox.state")
	operationKey = attribute.Key("sandbox.operation")
	eventKey     = attribute.Key("sandbox.event")
	failedKey    = attribute.Key("sandbox.failed")
)

// telemetry never carries a command, a path or a variable, other than in an error's text.
type telemetry struct {
	tracer    trace.Tracer
	durations metric.Float64Histogram
	events    metric.Int64Counter
	gauges    metric.Registration
}

func (s *shared) instrument() error {
	t, meter := &s.telemetry, s.cfg.MeterProvider.Meter(scope)
	t.tracer = s.cfg.TracerProvider.Tracer(scope)
	var errs [6]error
	t.durations, errs[0] = meter.Float64Histogram("sandbox.operation.duration", metric.WithUnit("s"),
		metric.WithExplicitBucketBoundaries(.0005, .001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 10, 60, 600))
	t.events, errs[1] = meter.Int64Counter("sandbox.events", metric.WithUnit("{event}"))
	var count, used, promised metric.Int64ObservableGauge
	count, errs[2] = meter.Int64ObservableGauge("sandbox.count", metric.WithUnit("{sandbox}"))
	used, errs[3] = meter.Int64ObservableGauge("sandbox.memory.usage", metric.WithUnit("By"))
	promised, errs[4] = meter.Int64ObservableGauge("sandbox.memory.promised", metric.WithUnit("By"))
	t.gauges, errs[5] = meter.RegisterCallback(func(_ context.Context, o metric.Observer) error {
		totals := map[[2]string][2]int64{}
		for _, b := range s.boxes() {
			key := [2]string{b.info.Provider, string(b.listing().State)}
			totals[key] = [2]int64{totals[key][0] + 1, totals[key][1] + b.measure().Memory}
		}
		for key, total := range totals {
			attrs := metric.WithAttributes(providerKey.String(key[0]), stateKey.String(key[1]))
			o.ObserveInt64(count, total[0], attrs)
			o.ObserveInt64(used, total[1], attrs)
		}
		o.ObserveInt64(promised, s.ledger.Taken()[ledger.Memory])
		return nil
	}, count, used, promised)
	return errors.Join(errs[:]...)
}

// observe starts an operation's span. Its end also records the duration.
func (s *shared) observe(ctx context.Context, operation string, attrs ...attribute.KeyValue) (_ context.Context, done func(*error)) {
	began := time.Now()
	ctx, span := s.telemetry.tracer.Start(ctx, "sandbox."+operation, trace.WithAttributes(attrs...))
	return ctx, func(err *error) {
		if *err != nil {
			span.SetStatus(codes.Error, (*err).Error())
		}
		span.End()
		s.telemetry.durations.Record(ctx, time.Since(began).Seconds(), metric.WithAttributes(operationKey.String(operation), failedKey.Bool(*err != nil)))
	}
}

func (b *box) attributes() []attribute.KeyValue {
	return []attribute.KeyValue{idKey.String(b.info.ID), providerKey.String(b.info.Provider)}
}

// begin is observe for a caller's use of the sandbox.
func (b *box) begin(ctx context.Context, operation string) (_ context.Context, done func(*error)) {
	used := b.use()
	ctx, observed := b.shared.observe(ctx, operation, b.attributes()...)
	return ctx, func(err *error) {
		used()
		observed(err)
	}
}
