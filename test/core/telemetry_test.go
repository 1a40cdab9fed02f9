package core_test

import (
	"bytes"
	"log/slog"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/codes"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/sandbox/sandbox"
)

func TestALifeIsReportedThreeWays(t *testing.T) {
	var kinds []sandbox.EventKind
	var logged bytes.Buffer
	spans, metrics, engine := tracetest.NewSpanRecorder(), sdkmetric.NewManualReader(), limitedFake()
	tracers := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans))
	m := open(t, sandbox.Config{
		TracerProvider: tracers, MeterProvider: sdkmetric.NewMeterProvider(sdkmetric.WithReader(metrics)),
		Logger: slog.New(slog.NewTextHandler(&logged, nil)),
		OnEvent: func(event sandbox.Event) {
			kinds = append(kinds, event.Kind)
			assert.Equal(t, map[string]string{"user": "a"}, event.Sandbox.Labels)
		},
	}, engine)
	ctx, request := tracers.Tracer("test").Start(t.Context(), "request")
	sb, err := m.Create(ctx, sandbox.Spec{Image: "image", Labels: map[string]string{"user": "a"},
		Env: map[string]string{"KEY": "dummy-value"}})
	require.NoError(t, err)
	engine.last.Load().memory.Store(12345)
	require.NoError(t, sb.Resize(ctx, sandbox.Limits{Memory: 1 << 30}))
	require.Error(t, sb.Pause(ctx))

	var collected metricdata.ResourceMetrics
	require.NoError(t, metrics.Collect(t.Context(), &collected))
	values := map[string]int64{}
	for _, metric := range collected.ScopeMetrics[0].Metrics {
		switch data := metric.Data.(type) {
		case metricdata.Gauge[int64]:
			values[metric.Name] = data.DataPoints[0].Value
		case metricdata.Sum[int64]:
			values[metric.Name] = int64(len(data.DataPoints))
		case metricdata.Histogram[float64]:
			values[metric.Name] = int64(len(data.DataPoints))
		}
	}
	assert.Equal(t, map[string]int64{
		"sandbox.count": 1, "sandbox.memory.usage": 12345, "sandbox.memory.promised": 1 << 30, "sandbox.events": 2,
		"sandbox.operation.duration": 3,
	}, values)

	statuses := map[string]codes.Code{}
	for _, span := range spans.Ended() {
		statuses[span.Name()] = span.Status().Code
		assert.Equal(t, request.SpanContext(), span.Parent())
		assert.Contains(t, span.Attributes(), attribute.String("sandbox.id", sb.Info().ID))
	}
	assert.Equal(t, map[string]codes.Code{"sandbox.create": codes.Unset, "sandbox.resize": codes.Unset,
		"sandbox.pause": codes.Error}, statuses)

	require.NoError(t, sb.Close())
	assert.Equal(t, []sandbox.EventKind{sandbox.EventStarted, sandbox.EventResized, sandbox.EventEnded}, kinds)
	assert.Regexp(t, `level=INFO msg="sandbox ended" .*id=`+sb.Info().ID, logged.String())
	assert.NotContains(t, logged.String(), "dummy-value")
}

func TestSandboxesAreFoundByLabelInTheirNamespace(t *testing.T) {
	cfg := sandbox.Config{StateDir: t.TempDir()}
	m, other := open(t, cfg, limitedFake()), open(t, cfg, limitedFake())
	tenant, err := m.In("tenant")
	require.NoError(t, err)
	labelled := func(m *sandbox.Manager, labels map[string]string) sandbox.Sandbox {
		return create(t, m, sandbox.Spec{Image: "image", Labels: labels})
	}
	wanted := map[string]string{"user": "a", "empty": ""}
	mine, theirs := labelled(m, map[string]string{"user": "a", "empty": "", "more": "x"}), labelled(other, wanted)
	labelled(m, map[string]string{"user": "a"})
	labelled(tenant, wanted)

	assert.Equal(t, []sandbox.Sandbox{mine}, m.Find(wanted))
	list, err := m.List(t.Context(), wanted)
	require.NoError(t, err)
	require.Len(t, list, 2)
	assert.Equal(t, []string{mine.Info().ID, theirs.Info().ID}, []string{list[0].ID, list[1].ID})
	assert.Equal(t, sandbox.Running, list[1].State)
}
