package bench

import (
	"encoding/json"
	"flag"
	"fmt"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"text/tabwriter"
)

var jsonFile = flag.String("table", "", "write the table to this `file` as JSON")

// A row compares costs, so less is better, and a ratio under 1 is in our favour.
type row struct {
	Name     string  `json:"name"`
	Baseline string  `json:"baseline"`
	Unit     string  `json:"unit,omitzero"`
	Rounds   int     `json:"rounds,omitzero"`
	Ours     summary `json:"ours,omitzero"`
	Theirs   summary `json:"theirs,omitzero"`
	Ratio    float64 `json:"ratio,omitzero"`
	Target   string  `json:"target,omitzero"`
	// Result is "met", "missed", "not measured" or, without a target, empty.
	Result string `json:"verdict,omitzero"`
}

// summary describes the rounds of one side. P99 is the worst round, unless there were more than a hundred.
type summary struct {
	Median float64 `json:"median"`
	P99    float64 `json:"p99"`
}

func summarize(values []float64) summary {
	sorted := slices.Sorted(slices.Values(values))
	n := len(sorted)
	return summary{(sorted[(n-1)/2] + sorted[n/2]) / 2, sorted[(99*n+99)/100-1]}
}

// comparison names the baseline that the library is measured against, and may have a target.
type comparison struct {
	baseline, target string
	isMet            func(ours, theirs float64) bool
}

// comparedWith returns a comparison with baseline that has no target yet.
func comparedWith(baseline string) comparison { return comparison{baseline: baseline} }

// atMost sets the target that the library costs at most ratio times the baseline.
func (g comparison) atMost(ratio float64) comparison {
	return comparison{
		g.baseline, "ratio ≤ " + formatNumber(ratio), func(ours, theirs float64) bool { return ours <= ratio*theirs },
	}
}

func (g comparison) faster(times float64) comparison { return g.atMost(1 / times) }

// atMostMore sets the target that the library costs at most amount more than the baseline.
func (g comparison) atMostMore(amount float64) comparison {
	return comparison{
		g.baseline, formatNumber(amount) + " more", func(ours, theirs float64) bool { return ours <= theirs+amount },
	}
}

var table []row

func nameOf(b *testing.B) string { return strings.TrimPrefix(b.Name(), "Benchmark") }

func (g comparison) record(b *testing.B, unit string, ours, theirs []float64) {
	r := row{
		Name:     nameOf(b),
		Baseline: g.baseline,
		Unit:     unit,
		Rounds:   len(ours),
		Ours:     summarize(ours),
		Theirs:   summarize(theirs),
		Target:   g.target,
	}
	if r.Theirs.Median != 0 {
		r.Ratio = r.Ours.Median / r.Theirs.Median
	}
	if g.isMet != nil {
		r.Result = map[bool]string{true: "met", false: "missed"}[g.isMet(r.Ours.Median, r.Theirs.Median)]
	}
	table = append(table, r)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(r.Ours.Median, "ours-"+unit)
	b.ReportMetric(r.Theirs.Median, "theirs-"+unit)
	b.ReportMetric(r.Ratio, "ratio")
}

func (g comparison) notMeasured(b *testing.B, why error) {
	table = append(table, row{Name: nameOf(b), Baseline: g.baseline, Result: "not measured"})
	b.Skip("not measured:", why)
}

// formatNumber rounds value to three significant digits, and writes it without an exponent.
func formatNumber(value float64) string {
	rounded, _ := strconv.ParseFloat(strconv.FormatFloat(value, 'g', 3, 64), 64)
	return strconv.FormatFloat(rounded, 'f', -1, 64)
}

func (r row) cells() []string {
	if r.Rounds == 0 {
		return []string{r.Name, r.Baseline, "", "", "", "", "", r.Result}
	}
	both := func(s summary) string {
		return fmt.Sprintf("%s (%s) %s", formatNumber(s.Median), formatNumber(s.P99), r.Unit)
	}
	ratio := formatNumber(math.Round(r.Ratio*1000) / 1000)
	return []string{r.Name, r.Baseline, fmt.Sprint(r.Rounds), both(r.Ours), both(r.Theirs), ratio, r.Target, r.Result}
}

func printTable() error {
	w := tabwriter.NewWriter(os.Stdout, 0, 0, 1, ' ', 0)
	line := func(cells ...string) { fmt.Fprintln(w, "| "+strings.Join(cells, "\t| ")+"\t|") }
	line("Work", "Baseline", "Rounds", "Ours (p99)", "Baseline (p99)", "Ratio", "Target", "Verdict")
	line(slices.Repeat([]string{"---"}, 8)...)
	for _, r := range table {
		line(r.cells()...)
	}
	if err := w.Flush(); err != nil || *jsonFile == "" {
		return err
	}
	text, err := json.MarshalIndent(table, "", "\t")
	if err != nil {
		return err
	}
	return os.WriteFile(*jsonFile, append(text, '\n'), 0o644)
}

func TestMain(m *testing.M) {
	status := m.Run()
	if table != nil {
		if err := printTable(); err != nil {
			fmt.Fprintln(os.Stderr, err)
			status = 1
		}
	}
	os.Exit(status)
}

func TestSpread(t *testing.T) {
	var values []float64
	for i := range 200 {
		values = append(values, float64(200-i))
	}
	for want, got := range map[summary]summary{
		{100.5, 198}: summarize(values),
		{2, 3}:       summarize(values[197:]),
		{200, 200}:   summarize(values[:1]),
	} {
		if got != want {
			t.Errorf("got %v, want %v", got, want)
		}
	}
}
