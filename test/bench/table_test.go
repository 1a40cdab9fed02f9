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
	Ours     spread  `json:"ours,omitzero"`
	Theirs   spread  `json:"theirs,omitzero"`
	Ratio    float64 `json:"ratio,omitzero"`
	Target   string  `json:"target,omitzero"`
	// Verdict is "met", "missed", "not measured" or, without a target, empty.
	Verdict string `json:"verdict,omitzero"`
}

// A spread's 99th percentile is the worst round, unless there were more than a hundred.
type spread struct {
	Median float64 `json:"median"`
	P99    float64 `json:"p99"`
}

func spreadOf(values []float64) spread {
	sorted := slices.Sorted(slices.Values(values))
	n := len(sorted)
	return spread{(sorted[(n-1)/2] + sorted[n/2]) / 2, sorted[(99*n+99)/100-1]}
}

// A goal is what ours is set against, and how it should compare.
type goal struct {
	baseline, target string
	isMet            func(ours, theirs float64) bool
}

func beside(baseline string) goal { return goal{baseline: baseline} }

func (g goal) atMost(ratio float64) goal {
	return goal{g.baseline, "ratio ≤ " + short(ratio), func(ours, theirs float64) bool { return ours <= ratio*theirs }}
}

func (g goal) faster(times float64) goal { return g.atMost(1 / times) }

func (g goal) atMostMore(amount float64) goal {
	return goal{g.baseline, short(amount) + " more", func(ours, theirs float64) bool { return ours <= theirs+amount }}
}

var table []row

func nameOf(b *testing.B) string { return strings.TrimPrefix(b.Name(), "Benchmark") }

func (g goal) record(b *testing.B, unit string, ours, theirs []float64) {
	r := row{Name: nameOf(b), Baseline: g.baseline, Unit: unit, Rounds: len(ours), Ours: spreadOf(ours), Theirs: spreadOf(theirs), Target: g.target}
	if r.Theirs.Median != 0 {
		r.Ratio = r.Ours.Median / r.Theirs.Median
	}
	if g.isMet != nil {
		r.Verdict = map[bool]string{true: "met", false: "missed"}[g.isMet(r.Ours.Median, r.Theirs.Median)]
	}
	table = append(table, r)
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(r.Ours.Median, "ours-"+unit)
	b.ReportMetric(r.Theirs.Median, "theirs-"+unit)
	b.ReportMetric(r.Ratio, "ratio")
}

func (g goal) notMeasured(b *testing.B, why error) {
	table = append(table, row{Name: nameOf(b), Baseline: g.baseline, Verdict: "not measured"})
	b.Skip("not measured:", why)
}

// short gives three significant digits, without an exponent.
func short(value float64) string {
	rounded, _ := strconv.ParseFloat(strconv.FormatFloat(value, 'g', 3, 64), 64)
	return strconv.FormatFloat(rounded, 'f', -1, 64)
}

func (r row) cells() []string {
	if r.Rounds == 0 {
		return []string{r.Name, r.Baseline, "", "", "", "", "", r.Verdict}
	}
	both := func(s spread) string { return fmt.Sprintf("%s (%s) %s", short(s.Median), short(s.P99), r.Unit) }
	return []string{r.Name, r.Baseline, fmt.Sprint(r.Rounds), both(r.Ours), both(r.Theirs), short(math.Round(r.Ratio*1000) / 1000), r.Target, r.Verdict}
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
	for want, got := range map[spread]spread{{100.5, 198}: spreadOf(values), {2, 3}: spreadOf(values[197:]), {200, 200}: spreadOf(values[:1])} {
		if got != want {
			t.Errorf("got %v, want %v", got, want)
		}
	}
}
