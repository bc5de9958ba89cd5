//! Orders of events that a rule of the protocol exists for. Each is forced, by holding one step.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::rows::Kind;
use super::tapped::Step;
use super::traps::*;
use crate::l2::{Op, PROBE, Reply};
use crate::{Breaker, L2State, Mode};

const SHARED: [Kind; 5] = [Kind::Plain, Kind::Declared, Kind::Learnt, Kind::Nested, Kind::Batch];

on_both_stores! {
    async fn a_reply_that_an_invalidation_overtakes_stays_out_of_l1(store) {
        let [a, b, _] = instances(store).await;
        for (version, (kind, key)) in (0..).zip([(Kind::Plain, "row:0"), (Kind::Declared, "declared:0"), (Kind::Declared, "row:0%dep")]) {
            b.read(kind).await;
            a.cache.set_mode(Mode::L2Only);
            a.cache.set_mode(Mode::Both);
            let mut reply = a.hold_reply_to_get(key);
            let call = a.start(kind);
            reply.reached().await;
            a.write().await;
            drop(reply);
            call.await.unwrap();
            assert_eq!(a.read(kind).await, version + 1);
            until(|| b.count(|f| f.entries) == 0).await;
        }
    }

    async fn a_fill_reply_that_an_invalidation_overtakes_stays_out_of_l1(store) {
        let [a, ..] = instances(store).await;
        let mut reply = a.traps.set(true, |step| runs(step, |op| matches!(op, Op::Replace { .. })));
        let call = a.start(Kind::Plain);
        reply.reached().await;
        a.write().await;
        drop(reply);
        assert_eq!((call.await.unwrap(), a.read(Kind::Plain).await), (0, 1));
    }

    async fn an_overtaken_load_reaches_no_other_instance_even_before_its_notice(store) {
        let [slow, writer, reader] = instances(store).await;
        let _deaf = slow.hold_notices();
        reader.cache.set_mode(Mode::L2Only);
        for (version, kind) in (1..).zip(SHARED) {
            let (call, query) = slow.start_slow(kind).await;
            writer.write().await;
            // The marker is made anew before the slow load can look at it.
            writer.read(Kind::Stale).await;
            drop(query);
            assert_eq!((call.await.unwrap(), reader.read(kind).await), (version - 1, version), "{kind:?}");
            writer.cache.invalidate_prefix("").await;
        }
    }

    async fn a_fill_needs_the_token_that_it_began_under(store) {
        let [first, second, reader] = instances(store).await;
        let _deaf = first.hold_notices();
        let (old, old_query) = first.start_slow(Kind::Plain).await;
        second.write().await;
        let (new, new_query) = second.start_slow(Kind::Plain).await;
        drop(old_query);
        assert_eq!(old.await.unwrap(), 0);
        assert_eq!(reader.cache.inspect("row:0").await.l2, L2State::NoValue);
        assert_eq!(first.count(|f| f.entries), 0, "a refused fill leaves L1 too");
        drop(new_query);
        assert_eq!((new.await.unwrap(), reader.read(Kind::Plain).await), (1, 1));
    }

    async fn a_takeover_keeps_the_token_so_a_slow_holder_loses_nothing(store) {
        let [slow, next, reader] = instances(store).await;
        let is_patch = |step: &Step| runs(step, |op| matches!(op, Op::Patch { .. }));
        let renewals: Vec<Hold> = (0..100).map(|_| slow.traps.set(false, is_patch)).collect();
        let (first, first_query) = slow.start_slow(Kind::Plain).await;
        let (mut takeover, mut second_query) = (next.traps.set(true, is_patch), next.queries.set(true, |_| true));
        next.start(Kind::Plain);
        takeover.reached().await;
        drop(takeover);
        second_query.reached().await;
        drop((renewals, first_query));
        assert_eq!((first.await.unwrap(), reader.read(Kind::Plain).await, reader.count(|f| f.l2_hits)), (0, 0, 1));
    }

    async fn a_claim_loses_to_a_fill_that_came_between(store) {
        let [a, late, _] = instances(store).await;
        let (cancelled, _query) = a.start_slow(Kind::Plain).await;
        let mut release = a.traps.set(true, |step| runs(step, |op| matches!(op, Op::Patch { .. })));
        cancelled.abort();
        release.reached().await;
        let mut claim = late.traps.set(false, |step| runs(step, |op| matches!(op, Op::Patch { .. })));
        let call = late.start(Kind::Plain);
        claim.reached().await;
        a.read(Kind::Plain).await;
        drop(claim);
        assert_eq!((call.await.unwrap(), late.count(|f| f.loads)), (0, 0));
    }

    async fn l2_is_not_believed_while_an_invalidation_is_undelivered(store) {
        let [a, ..] = instances(store).await;
        for (version, (kind, by_prefix)) in (1..).zip([(Kind::Plain, true), (Kind::Declared, true), (Kind::Declared, false)]) {
            a.read(kind).await;
            let delivery = a.write_undelivered(by_prefix).await;
            assert_eq!(a.read(kind).await, version, "{kind:?}");
            drop(delivery);
            a.cache.invalidate_prefix("").await;
        }
        a.read(Kind::Plain).await;
        let delivery = a.write_undelivered(false).await;
        let call = a.start(Kind::Plain);
        sleep(Duration::from_millis(50)).await;
        drop(delivery);
        assert_eq!(call.await.unwrap(), 4);
    }

    async fn a_prefix_deletes_entries_then_markers_and_publishes_last(store) {
        let [writer, reader, _] = instances(store).await;
        reader.read(Kind::Plain).await;
        let mut scanned = writer.traps.set(true, |step| matches!(step, Step::Scan { .. }));
        let cache = writer.cache.clone();
        writer.rows.write(0);
        let invalidation = tokio::spawn(async move { cache.invalidate_prefix("row:").await });
        scanned.reached().await;
        // It makes its marker after the first scan, and builds on an entry that is about to go.
        assert_eq!(reader.read(Kind::Nested).await, 0);
        assert_eq!(reader.count(|f| f.entries), 2, "no notice has gone out yet");
        drop(scanned);
        invalidation.await.unwrap();
        until(|| reader.count(|f| f.entries) == 0).await;
        assert_eq!((reader.read(Kind::Nested).await, reader.read(Kind::Plain).await), (1, 1));
    }

    async fn a_value_built_on_an_overtaken_flight_stays_out_of_l2(store) {
        let [a, writer, reader] = instances(store).await;
        let _deaf = a.hold_notices();
        let (_inner, query) = a.start_slow(Kind::Plain).await;
        writer.write().await;
        writer.read(Kind::Plain).await;
        let outer = a.start(Kind::Nested);
        until(|| a.count(|f| f.waits) == 1).await;
        drop(query);
        assert_eq!((outer.await.unwrap(), reader.read(Kind::Nested).await), (0, 1));
    }

    async fn a_local_answer_is_compared_only_after_its_marker_exists(store) {
        let [a, writer, reader] = instances(store).await;
        a.read(Kind::Plain).await;
        let _deaf = a.hold_notices();
        let mut marking = a.traps.set(false, |step| runs(step, |op| matches!(op, Op::Mark { .. })));
        let outer = a.start(Kind::Nested);
        marking.reached().await;
        writer.write().await;
        drop(marking);
        assert_eq!((outer.await.unwrap(), reader.read(Kind::Nested).await), (0, 1));
    }

    async fn a_local_answer_counts_while_its_own_fill_is_on_its_way(store) {
        let [a, reader, _] = instances(store).await;
        let mut fill = a.traps.set(false, |step| runs(step, |op| matches!(op, Op::Replace { .. })));
        a.rows.read(&a.cache, Kind::Plain, 0).await.unwrap();
        fill.reached().await;
        a.rows.read(&a.cache, Kind::Nested, 0).await.unwrap();
        assert_eq!((reader.read(Kind::Nested).await, reader.count(|f| f.loads)), (0, 0));
    }

    async fn a_local_answer_is_outdated_although_its_key_was_refilled_under_the_same_token(store) {
        let [a, writer, reader] = instances(store).await;
        a.read(Kind::Declared).await;
        let _deaf = a.hold_notices();
        writer.write().await;
        writer.read(Kind::Declared).await;
        assert_eq!((a.read(Kind::NestedDeclared).await, reader.read(Kind::NestedDeclared).await), (0, 1));
    }

    async fn a_local_answer_counts_once_its_own_local_answers_have_been_checked(store) {
        let [a, reader, _] = instances(store).await;
        for kind in [Kind::Plain, Kind::Nested, Kind::TwiceNested] {
            a.read(kind).await;
        }
        assert_eq!((reader.read(Kind::TwiceNested).await, reader.count(|f| f.loads)), (0, 0));
    }

    async fn a_local_answer_that_was_built_on_an_outdated_one_never_counts(store) {
        let [a, writer, reader] = instances(store).await;
        a.read(Kind::Plain).await;
        let _deaf = a.hold_notices();
        writer.write().await;
        a.read(Kind::Nested).await;
        assert_eq!((a.read(Kind::TwiceNested).await, reader.read(Kind::TwiceNested).await), (0, 1));
    }

        async fn an_unchecked_answer_never_counts_although_its_markers_came_before_its_load(store) {
        let [a, writer, reader] = instances(store).await;
        writer.read(Kind::Nested).await;
        a.read(Kind::Plain).await;
        let _deaf = a.hold_notices();
        writer.write().await;
        // The outdated entry in L2 tells it which markers to make.
        a.read(Kind::Nested).await;
        assert_eq!((a.read(Kind::TwiceNested).await, reader.read(Kind::TwiceNested).await), (0, 1));
    }

    async fn a_caller_does_not_wait_for_its_fill_but_a_shutdown_does(store) {
        let [a, reader, _] = instances(store).await;
        let mut fill = a.traps.set(false, |step| runs(step, |op| matches!(op, Op::Replace { .. })));
        timeout(PATIENCE, a.rows.read(&a.cache, Kind::Plain, 0)).await.unwrap().unwrap();
        fill.reached().await;
        assert!(timeout(Duration::from_millis(50), a.cache.shutdown()).await.is_err());
        drop(fill);
        a.cache.shutdown().await.unwrap();
        assert!(matches!(reader.cache.inspect("row:0").await.l2, L2State::Entry { .. }));
    }

    async fn claiming_an_outdated_entry_does_not_revive_it(store) {
        let [a, b, _] = instances(store).await;
        a.read(Kind::Declared).await;
        a.write().await;
        let (_reload, query) = a.start_slow(Kind::Declared).await;
        let call = b.start(Kind::Declared);
        until(|| b.count(|f| f.waits) > 0 || call.is_finished()).await;
        drop(query);
        assert_eq!(call.await.unwrap(), 1);
    }

    async fn a_waiter_takes_an_entry_only_if_it_was_current_during_its_call(store) {
        let [holder, early, late] = instances(store).await;
        let (_, query) = holder.start_slow(Kind::Declared).await;
        let before = early.start(Kind::Declared);
        until(|| early.count(|f| f.waits) == 1).await;
        early.write().await;
        let after = late.start(Kind::Declared);
        until(|| late.count(|f| f.waits) == 1).await;
        let mut claim = late.traps.set(false, |step| runs(step, |op| matches!(op, Op::Patch { .. })));
        drop(query);
        assert_eq!((before.await.unwrap(), early.count(|f| f.loads)), (0, 0));
        claim.reached().await;
        drop(claim);
        assert_eq!((after.await.unwrap(), early.read(Kind::Declared).await), (1, 1));
    }

    async fn a_waiters_last_poll_brings_the_value(store) {
        let [holder, waiter, _] = instances(store).await;
        let (_, query) = holder.start_slow(Kind::Declared).await;
        let call = waiter.start(Kind::Declared);
        until(|| waiter.count(|f| f.waits) == 1).await;
        let is_read = |op: &Op| matches!(op, Op::Get(key) if !key.starts_with(PROBE));
        let _no_other_read = waiter.traps.set(false, move |step| runs(step, is_read));
        drop(query);
        assert_eq!((call.await.unwrap(), waiter.count(|f| f.l2_hits)), (0, 1));
    }

    async fn a_marker_that_an_inner_call_made_proves_nothing_about_an_earlier_read(store) {
        let [a, writer, reader] = instances(store).await;
        let _deaf = a.hold_notices();
        // An old marker for the other row, so that only row 0 is in doubt.
        reader.rows.read(&reader.cache, Kind::Declared, 1).await.unwrap();
        sleep(Duration::from_millis(300)).await;
        let (call, query) = a.start_slow(Kind::NestedLearnt).await;
        writer.write().await;
        drop(query);
        assert_eq!((call.await.unwrap(), reader.read(Kind::NestedLearnt).await), (0, 1));
    }

    async fn who_joins_after_an_invalidation_of_a_name_learnt_later_starts_anew(store) {
        let [a, ..] = instances(store).await;
        for (version, other_invalidations) in [(1, 0), (2, 20_000)] {
            a.cache.invalidate("learnt:0").await;
            a.cache.set_mode(Mode::L1Only);
            let (first, query) = a.start_slow(Kind::Learnt).await;
            a.write().await;
            // Enough of these push the name out of the log.
            a.cache.invalidate_many((0..other_invalidations).map(|n| format!("other:{n}"))).await;
            let second = a.start(Kind::Learnt);
            until(|| a.count(|f| f.waits) == version).await;
            drop(query);
            assert_eq!((first.await.unwrap(), second.await.unwrap()), (version - 1, version));
        }
    }

    async fn a_failed_load_gets_no_stale_value_whose_invalidation_is_undelivered(store) {
        let [a, ..] = instances(store).await;
        a.read(Kind::Stale).await;
        sleep(Duration::from_secs(1)).await;
        a.queries_fail.store(true, SeqCst);
        assert_eq!((a.read(Kind::Stale).await, a.count(|f| f.load_errors)), (0, 1));
        let mut query = a.queries.set(true, |_| true);
        let call = tokio::spawn(a.rows.read(&a.cache, Kind::Stale, 0));
        query.reached().await;
        let _delivery = a.invalidate_undelivered("stale:0", false).await;
        drop(query);
        assert_eq!(call.await.unwrap(), Err(()));
    }

    async fn l1_is_cleared_only_once_the_subscription_is_back(store) {
        let [a, writer, _] = instances(store).await;
        let mut reconnection = a.traps.set(false, |step| matches!(step, Step::Connect));
        a.network.disconnect();
        reconnection.reached().await;
        a.read(Kind::Plain).await;
        let (_call, query) = a.start_slow(Kind::Declared).await;
        writer.write().await;
        drop(reconnection);
        until(|| a.cache.stats().breaker == Breaker::Closed).await;
        drop(query);
        assert_eq!((a.read(Kind::Plain).await, a.read(Kind::Declared).await), (1, 1));
    }

    async fn a_key_that_is_invalidated_again_outlasts_its_earlier_confirmation(store) {
        let [a, b, _] = instances(store).await;
        let mut first = a.traps.set(true, |step| matches!(step, Step::Delete { .. }));
        let cache = a.cache.clone();
        let earlier = tokio::spawn(async move { cache.invalidate("row:0").await });
        first.reached().await;
        b.read(Kind::Declared).await;
        let _second = a.write_undelivered(false).await;
        drop(first);
        earlier.await.unwrap();
        assert_eq!(a.read(Kind::Declared).await, 1);
    }

    async fn a_scan_goes_on_after_a_reconnection_but_not_on_another_server(store) {
        let [a, ..] = instances(store).await;
        for has_restarted in [true, false] {
            let scanning = |of: &'static str| a.traps.set(false, move |step| matches!(step, Step::Scan { suffix } if suffix == of));
            let (mut second_pass, cache) = (scanning("%dep"), a.cache.clone());
            tokio::spawn(async move { cache.invalidate_prefix("row:").await });
            second_pass.reached().await;
            let mut next = scanning(if has_restarted { "" } else { "%dep" });
            let _never = (!has_restarted).then(|| scanning(""));
            if has_restarted {
                a.network.change_history();
            }
            a.network.disconnect();
            next.reached().await;
            drop(next);
            until(|| a.cache.stats().queued_invalidations == 0).await;
            a.traps.clear();
        }
    }

    async fn a_checkpoint_written_after_an_unnoticed_failover_vouches_for_nothing(store) {
        let [a, b, _] = instances(store.clone()).await;
        b.read(Kind::Plain).await;
        let session = store.connect("", Arc::new(|_| ())).await.unwrap();
        let row = async || session.run(&[Op::Get("row:0".into())]).await.remove(0);
        let Reply::Found(value) = row().await else { panic!() };
        let mut checkpoint = a.traps.set(false, |step| is_on(step, ":sent:", true));
        a.write().await;
        checkpoint.reached().await;
        // The replica has the old row, and gets the checkpoint.
        session.run(&[Op::Create { key: "row:0".into(), value, ttl: 2 * PATIENCE }]).await;
        a.network.change_history();
        let mut replay = a.traps.set(true, |step| matches!(step, Step::Delete { .. }));
        drop(checkpoint);
        replay.reached().await;
        assert_eq!(row().await, Reply::Absent);
    }

    async fn a_checkpoint_is_read_before_it_is_overwritten(store) {
        let [a, ..] = instances(store.clone()).await;
        let session = store.connect("", Arc::new(|_| ())).await.unwrap();
        let _no_look = a.traps.set(false, |step| is_on(step, ":writes:", false));
        let invalidate = async |name| {
            a.cache.invalidate(name).await;
            sleep(Duration::from_millis(300)).await;
        };
        invalidate("first").await;
        let key = session.scan(0, "%probe:sent", "", 0).await.unwrap().0.remove(0);
        let Reply::Found(value) = session.run(&[Op::Get(key.clone())]).await.remove(0) else { panic!() };
        invalidate("lost").await;
        let expect = value.slice(..4);
        session.run(&[Op::Replace { key, expect, value, ttl: PATIENCE }]).await;
        let mut replay = a.traps.set(false, |step| matches!(step, Step::Delete { keys, .. } if keys.contains(&"lost".into())));
        a.cache.invalidate("next").await;
        replay.reached().await;
    }

    async fn a_write_is_recorded_while_a_new_session_looks_for_dead_writers(store) {
        let [a, ..] = instances(store).await;
        let mut looks = Vec::from_iter((0..3).map(|_| a.traps.set(false, |step| is_on(step, ":writes:", false))));
        // The old session's look, and then the new one's.
        looks[0].reached().await;
        a.network.renew();
        looks[1].reached().await;
        let write = a.cache.scope(crate::write_scope(a.cache.invalidate("row:0")));
        let mut recorded = a.traps.set(true, |step| is_on(step, ":writes:", true));
        tokio::select! {
            _ = write => panic!("the write has ended with no record"),
            () = recorded.reached() => {}
        }
    }

    async fn a_key_that_comes_back_is_not_read_before_its_replay(store) {
        let [a, b, _] = instances(store.clone()).await;
        b.read(Kind::Declared).await;
        let session = store.connect("", Arc::new(|_| ())).await.unwrap();
        let Some(Reply::Found(value)) = session.run(&[Op::Get("row:0%dep".into())]).await.pop() else { panic!() };
        a.write().await;
        // As from a snapshot, which has the marker and no checkpoint.
        sleep(Duration::from_millis(300)).await;
        let (checkpoints, _) = session.scan(0, "%probe:sent", "", 0).await.unwrap();
        session.run(&Vec::from_iter(checkpoints.into_iter().map(Op::Delete))).await;
        session.run(&[Op::Create { key: "row:0%dep".into(), value, ttl: PATIENCE }]).await;
        let mut replay = a.traps.set(false, |step| matches!(step, Step::Delete { .. }));
        a.network.change_history();
        a.network.disconnect();
        replay.reached().await;
        assert_eq!(a.read(Kind::Declared).await, 1);
    }
}
