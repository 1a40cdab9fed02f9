// Package telemetry reports a manager's spans and metrics through OpenTelemetry. They never
// carry a command, a path or a variable, other than in an error's text.
package telemetry

import (
	"context"
	"errors"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/metric"
	metricnoop "go.opentelemetry.io/otel/metric/noop"
	"go.opentelemetry.io/otel/trace"
	tracenoop "go.opentelemetry.io/otel/trace/noop"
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

// durationBuckets are in seconds.
var durationBuckets = []float64{.0005, .001, .0025, .005, .01, .025, .05, .1, .25, .5, 1, 2.5, 10, 60, 600}

// A Recorder is safe for concurrent use.
type Recorder struct {
	tracer    trace.Tracer
	durations metric.Float64Histogram
	events    metric.Int64Counter
	gauges    metric.Registration
}

// A Sample is one sandbox, as the gauges count it.
type Sample struct {
	Provider, State string
	Memory          int64
}

// A Sampler returns every sandbox, and the sum of their memory limits.
type Sampler func() (samples []Sample, promised int64)

// New returns a Recorder, which must be closed. A nil provider records nothing.
func New(tracers trace.TracerProvider, meters metric.MeterProvider, sample Sampler) (*Recorder, error) {
	if tracers == nil {
		tracers = tracenoop.NewTracerProvider()
	}
	if meters == nil {
		meters = metricnoop.NewMeterProvider()
	}
	meter := meters.Meter(scope)
	durations, durationsErr := meter.Float64Histogram("sandbox.operation.duration",
		metric.WithUnit("s"), metric.WithExplicitBucketBoundaries(durationBuckets...))
	events, eventsErr := meter.Int64Counter("sandbox.events", metric.WithUnit("{event}"))
	if err := errors.Join(durationsErr, eventsErr); err != nil {
		return nil, err
	}
	gauges, err := registerGauges(meter, sample)
	if err != nil {
		return nil, err
	}
	return &Recorder{tracer: tracers.Tracer(scope), durations: durations, events: events, gauges: gauges}, nil
}

func registerGauges(meter metric.Meter, sample Sampler) (metric.Registration, error) {
	count, countErr := meter.Int64ObservableGauge("sandbox.count", metric.WithUnit("{sandbox}"))
	used, usedErr := meter.Int64ObservableGauge("sandbox.memory.usage", metric.WithUnit("By"))
	promised, promisedErr := meter.Int64ObservableGauge("sandbox.memory.promised", metric.WithUnit("By"))
	if err := errors.Join(countErr, usedErr, promisedErr); err != nil {
		return nil, err
	}
	observe := func(_ context.Context, o metric.Observer) error {
		type group struct{ provider, state string }
		counts, memory := map[group]int64{}, map[group]int64{}
		samples, promisedBytes := sample()
		for _, s := range samples {
			counts[group{s.Provider, s.State}]++
			memory[group{s.Provider, s.State}] += s.Memory
		}
		for g, n := range counts {
			attrs := metric.WithAttributes(providerKey.String(g.provider), stateKey.String(g.state))
			o.ObserveInt64(count, n, attrs)
			o.ObserveInt64(used, memory[g], attrs)
		}
		o.ObserveInt64(promised, promisedBytes)
		return nil
	}
	return meter.RegisterCallback(observe, count, used, promised)
}

// Close stops the calls to the Sampler. It may be called more than once.
func (r *Recorder) Close() {
	_ = r.gauges.Unregister() // it fails only if it has been done
}

// Begin starts an operation's span. The function that it returns ends the span, and records the duration.
func (r *Recorder) Begin(
	ctx context.Context, operation string, attrs ...attribute.KeyValue,
) (_ context.Context, end func(*error)) {
	began := time.Now()
	ctx, span := r.tracer.Start(ctx, "sandbox."+operation, trace.WithAttributes(attrs...))
	return ctx, func(err *error) {
		if *err != nil {
			span.SetStatus(codes.Error, (*err).Error())
		}
		span.End()
		outcome := metric.WithAttributes(operationKey.String(operation), failedKey.Bool(*err != nil))
		r.durations.Record(ctx, time.Since(began).Seconds(), outcome)
	}
}

// CountEvent counts one step in a sandbox's life.
func (r *Recorder) CountEvent(kind, provider string, failed bool) {
	attrs := metric.WithAttributes(eventKey.String(kind), providerKey.String(provider), failedKey.Bool(failed))
	r.events.Add(context.Background(), 1, attrs)
}

// Attributes identify a sandbox in a span.
func Attributes(id, provider string) []attribute.KeyValue {
	return []attribute.KeyValue{idKey.String(id), providerKey.String(provider)}
}

// Identify adds a sandbox's Attributes to the span in ctx, which began before the sandbox was known.
func Identify(ctx context.Context, id, provider string) {
	trace.SpanFromContext(ctx).SetAttributes(Attributes(id, provider)...)
}
